# More pretraining of a small real base model, on any machine. Every token is learned, in windows of data.max_length.
# Point data.train at your own folder of .txt or .md files. In the checkout, this manual stands in for one.
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: docs
  eval: 0.1
  max_length: 512
train:
  method: full
  lr: 1e-4
output: runs/continue-pretraining
