# QLoRA on an 8B model, for one GPU. The model is gated: accept its terms on the hub, and run `hf auth login`.
# Point data.train at your own JSONL, and name its columns in data.prompt and data.response.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  quantize: nf4
data:
  train: configs/quickstart/train.jsonl
  eval: 0.05
  prompt: "{order}"
  response: "{ticket}"
train:
  eval_every: 50
output: runs/llama-3.1-8b-qlora
