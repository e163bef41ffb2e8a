# On-policy distillation between two small real models, on any machine. The student is shown no answer and no reward.
# It learns from a larger model that corrects its every token, and that alone reads the instructions in `context`:
#   "Two lattes and three mochas, please. How many drinks is that?"  ->  "2 lattes + 3 mochas = 5 drinks"
# The data is synthetic: see quickstart/make_data.py.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: configs/quickstart/sums-train.jsonl
  eval: configs/quickstart/sums-eval.jsonl
  prompt: "{order} How many drinks is that?"
  response: "{total}"  # only the evaluation sees it
train:
  objective: distill
  steps: 80
  lr: 1e-3
  eval_every: 20
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  context: "Add up the drinks. Write only the sum, as in: 3 + 5 = 8"
  on_policy: true
  max_tokens: 24
eval:
  metrics: [number]
  max_tokens: 24
output: runs/quickstart-distill
