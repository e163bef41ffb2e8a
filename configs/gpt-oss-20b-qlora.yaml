# QLoRA on gpt-oss, traced to fit a 16 GB GPU. The experts stay in their own 4 bits, and attention is stored in NF4.
# Reasoning goes to the analysis channel, and the answer to the final one.
model:
  name: openai/gpt-oss-20b
  quantize: nf4
lora:
  rank: 4
  alpha: 8
data:
  train: configs/samples/reasoning.jsonl
  template_vars: {reasoning_effort: medium}
output: runs/gpt-oss-20b-qlora
