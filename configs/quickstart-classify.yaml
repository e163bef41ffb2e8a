# A classifier on a small real model, on any machine. It sorts messages to a cafe into eight topics:
#   "I was charged twice for one latte."  ->  billing
# The data is synthetic: see quickstart/make_messages.py.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: configs/quickstart/messages-train.csv
  eval: configs/quickstart/messages-eval.csv
  system: Name the topic.
  prompt: "{message}"
  response: "{topic}"
train:
  epochs: 2
  lr: 1e-3
eval:
  labels: auto
  best: macro_f1
output: runs/quickstart-classify
