# GRPO on a small real model, on any machine. It is shown no answer, and learns from a reward of 1 or 0 alone:
#   "Two lattes and three mochas, please. How many drinks is that?"  ->  an answer whose last number is 5
# The data is synthetic: see quickstart/make_data.py.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: configs/quickstart/sums-train.jsonl
  eval: configs/quickstart/sums-eval.jsonl
  system: Answer with one number.
  prompt: "{order} How many drinks is that?"
  response: "{total}"  # only the reward sees it
train:
  objective: grpo
  batch_size: 8
  steps: 20
  lr: 5e-4
  eval_every: 10
grpo:
  rewards: [number]
  samples: 8
  max_tokens: 20
output: runs/quickstart-grpo
