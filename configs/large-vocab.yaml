# QLoRA on a model with 102,400 tokens, on Alpaca-style rows. For 152,064, set model.name=Qwen/Qwen2.5-7B-Instruct.
# Elsewhere this job has failed because the loss kernel took no more than 65,536 columns.
model:
  name: deepseek-ai/deepseek-llm-7b-chat
  quantize: nf4
data:
  train: configs/samples/instructions.jsonl
  prompt: "{instruction}\n\n{input}"
  response: "{output}"
output: runs/large-vocab
