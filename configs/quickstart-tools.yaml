# The first half of teaching a small real model to use tools: how a call is written. quickstart-agent.yaml is the second.
#   "Call stock for the scone."  ->  stock(item="scone")  ->  41  ->  "It is 41."
# The data is synthetic: see quickstart/make_lookups.py.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: configs/quickstart/calls.jsonl
  chat_template: chatml  # the model's own has no tools
train:
  batch_size: 4
  epochs: 3
  lr: 1e-3
output: runs/quickstart-tools
