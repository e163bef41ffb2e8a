# QLoRA on a 70B model, on two GPUs. Each keeps half of the 4-bit weights, and they travel packed. The model is gated.
model:
  name: meta-llama/Llama-3.1-70B-Instruct
  quantize: nf4
data:
  train: configs/samples/instructions.jsonl
  prompt: "{instruction}\n\n{input}"
  response: "{output}"
train:
  devices: 2
  shard: all
output: runs/llama-3.1-70b-qlora
