# QLoRA on a small real model, on any machine. It learns to turn a cafe order into a kitchen ticket:
#   "Could I get two large lattes with oat milk to go?"  ->  "2x latte | L | oat | out"
# The data is synthetic: see quickstart/make_data.py.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantize: nf4
lora:
  rank: 16
  alpha: 32
data:
  train: configs/quickstart/train.jsonl
  eval: configs/quickstart/eval.jsonl
  system: Write the kitchen ticket.
  prompt: "{order}"
  response: "{ticket}"
train:
  batch_size: 8
  epochs: 1
  lr: 1e-3
  eval_every: 15
  samples: 3
eval:
  metrics: [exact_match]
  max_tokens: 24
output: runs/quickstart
