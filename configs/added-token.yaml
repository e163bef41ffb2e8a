# LoRA on a LLaMA-1 model, with one new token. The embedding and the head each grow a row, which is trained.
# Elsewhere this job has failed with a device-side assert, because the embedding was never grown.
model:
  name: huggyllama/llama-7b
  add_tokens: ["<|answer|>"]
lora:
  rank: 4
  dropout: 0.1
  targets: [q_proj, v_proj]
data:
  train: configs/samples/instructions.jsonl
  chat_template: none
  prompt: "{instruction}\n{input}<|answer|>"
  response: "{output}"
output: runs/added-token
