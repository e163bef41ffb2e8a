# DPO after SFT, on any machine. Run the quickstart first: this goes on from its adapter, with no merge.
# The quickstart never saw an order that changes its mind, such as "two lattes, no, make that three". Here the
# ticket for what was meant is chosen, and the one for what was said first is rejected.
# The data is synthetic: see quickstart/make_data.py.
model:
  adapter: runs/quickstart
data:
  train: configs/quickstart/pairs-train.jsonl
  eval: configs/quickstart/pairs-eval.jsonl
  system: Write the kitchen ticket.
  prompt: "{order}"
  chosen: "{meant}"
  rejected: "{said_first}"
train:
  objective: dpo
  batch_size: 8
  lr: 2e-4
  eval_every: 10
preference:
  sft_weight: 1.0  # the two tickets differ in one word, so pushing one down would drag the other with it
eval:
  metrics: [exact_match]
  max_tokens: 24
output: runs/quickstart-dpo
