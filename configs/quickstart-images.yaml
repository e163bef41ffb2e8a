# A small real model that sees, on any machine. It reads a price tag into JSON:
#   a picture  ->  {"item": "scone", "price": "4.25", "sticker": "blue"}
# The pictures are synthetic. Draw them first: python configs/quickstart/draw_tags.py
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: runs/tags/train.jsonl
  eval: runs/tags/eval.jsonl
  images: image
  max_image_tokens: 64  # one tile, where the model's own setting has 17
  prompt: Give the item, the price and the sticker's colour as JSON.
  response: "{tag}"
train:
  epochs: 2
  lr: 5e-4
eval:
  metrics: [json_match]
output: runs/quickstart-images
