# QLoRA on Qwen3.5 with pictures, for one 24 GB GPU. Its memory is traced, and it has not been run on a GPU.
# Point data.train at your own, or draw these synthetic ones: python configs/quickstart/draw_tags.py
model:
  name: Qwen/Qwen3.5-9B
  quantize: nf4
data:
  train: runs/tags/train.jsonl
  eval: runs/tags/eval.jsonl
  images: image
  max_image_tokens: 1024  # a megapixel. A phone's photo would otherwise be 12,000 tokens.
  prompt: Give the item, the price and the sticker's colour as JSON.
  response: "{tag}"
  template_vars: {enable_thinking: false}
eval:
  metrics: [json_match]
output: runs/qwen3.5-9b-images
