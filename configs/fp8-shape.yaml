# Full fine-tuning of Llama-2-7B in FP8, on three short texts. It needs compute capability 8.9, and an 80 GB GPU
# or several smaller ones (train.devices=all). train.compile=true works too. The model is gated.
# Elsewhere this job has failed because a dimension was not divisible by 16: the token count, in the weight gradient.
model:
  name: meta-llama/Llama-2-7b-hf
  fp8: true
data:
  train: configs/samples/three-texts.jsonl
train:
  method: full
  batch_size: 2
  optimizer: sgd
  lr: 1e-3
output: runs/fp8-shape
