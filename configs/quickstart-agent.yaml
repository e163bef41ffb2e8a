# An agent, on any machine. Run quickstart-tools.yaml first. From a reward of 1 or 0 alone, it learns which tool to call:
#   "When will the tart be ready?"  ->  time(item="tart")  ->  23  ->  "It is 23."
# The data is synthetic: see quickstart/make_lookups.py.
model:
  adapter: runs/quickstart-tools
data:
  train: configs/quickstart/lookups-train.jsonl
  eval: configs/quickstart/lookups-eval.jsonl
  chat_template: chatml
train:
  objective: grpo
  batch_size: 6
  steps: 20
  lr: 3e-4
  eval_every: 10
grpo:
  tools:
    - configs/quickstart/cafe.py:price
    - configs/quickstart/cafe.py:stock
    - configs/quickstart/cafe.py:time
  rewards: [number]
  temperature: 1.2  # so that it goes on trying each tool
  max_turns: 2
  max_tokens: 40
  max_result_tokens: 24
output: runs/quickstart-agent
