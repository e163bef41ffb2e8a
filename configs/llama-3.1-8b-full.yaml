# Every weight of an 8B model, sharded over all the GPUs of one machine. With 8-bit AdamW, the weights, gradients and
# optimizer take 10 bytes a parameter: 75 GiB in all. The model is gated.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:
  train: configs/samples/instructions.jsonl
  prompt: "{instruction}\n\n{input}"
  response: "{output}"
train:
  method: full
  optimizer: adamw8bit
  batch_size: 32
  devices: all
  shard: all
output: runs/llama-3.1-8b-full
