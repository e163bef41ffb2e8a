# QLoRA on Qwen3.5's text model, with reasoning traces. The vision tower is not loaded, and an export carries it along.
# Point data.train at your own chats. Qwen/Qwen3.5-27B takes the same settings, and is traced to fit a 24 GB GPU.
model:
  name: Qwen/Qwen3.5-9B
  quantize: nf4
data:
  train: configs/samples/reasoning.jsonl
output: runs/qwen3.5-9b-qlora
