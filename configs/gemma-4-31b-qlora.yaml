# QLoRA on Gemma 4's text model, traced to fit a 24 GB GPU. The smaller Gemmas take the same settings.
# Gemma overflows in fp16, so on a GPU without bf16, such as a T4, it runs in fp32. Choose a small one there.
model:
  name: google/gemma-4-31B-it
  quantize: nf4
lora:
  rank: 4
  alpha: 8
data:
  train: configs/samples/instructions.jsonl
  prompt: "{instruction}\n\n{input}"
  response: "{output}"
output: runs/gemma-4-31b-qlora
