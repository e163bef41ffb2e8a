# A reward model from a small real model, on any machine. It learns to prefer the reply that fits a message:
#   "Has anyone handed in a scarf?"  ->  "We will look in our lost property box." over "Sorry about the long wait."
# Any reply may be either, so it must read the message too.
# The data is synthetic: see quickstart/make_messages.py.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: configs/quickstart/replies-train.csv
  eval: configs/quickstart/replies-eval.csv
  system: You answer for a cafe.
  prompt: "{message}"
  chosen: "{fitting}"
  rejected: "{off_topic}"
train:
  objective: reward
  epochs: 2
  lr: 5e-4
  eval_every: 26
output: runs/quickstart-reward
