# An agent that does school maths with a calculator, by QLoRA on one 24 GB GPU. It is rewarded for the right last number.
# The data is GSM8K (Cobbe et al., 2021). This recipe's memory is traced, and it has not been run on a GPU.
model:
  name: Qwen/Qwen3-8B
  quantize: nf4
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test, limit: 256}
  system: Use the calculator for each step. End with the answer in \boxed{}.
  prompt: "{question}"
  response: "{answer}"
  max_length: 768
  template_vars: {enable_thinking: false}
train:
  objective: grpo
  batch_size: 8
  steps: 200
  lr: 2e-5
  schedule: constant
  eval_every: 50
grpo:
  tools:
    - configs/samples/calculator.py:calculate
  rewards: [number]
  max_turns: 8
  max_tokens: 256
  max_result_tokens: 32
  max_episode_tokens: 1536
output: runs/gsm8k-agent
