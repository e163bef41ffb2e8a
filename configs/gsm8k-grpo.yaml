# GRPO on school maths, for one 24 GB GPU. The reward is whether an answer's last number is the right one.
# The data is GSM8K (Cobbe et al., 2021). This recipe's memory is traced, and it has not been run on a GPU.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test, limit: 256}
  system: Solve the problem step by step. End with the answer in \boxed{}.
  prompt: "{question}"
  response: "{answer}"
  max_length: 512
train:
  objective: grpo
  batch_size: 16
  steps: 300
  lr: 2e-5
  schedule: constant
  eval_every: 50
grpo:
  rewards: [number]
  samples: 8
  max_tokens: 512
output: runs/gsm8k-grpo
