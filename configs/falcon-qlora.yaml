# QLoRA on Falcon-7B, on dialogues written out as plain text. Its old config (RWForCausalLM) works too.
# Elsewhere this job has failed with a matmul of 512x4544 by 1x10614784, in the adapter on the fused QKV.
model:
  name: tiiuae/falcon-7b
  quantize: nf4
lora:
  rank: 64
  alpha: 16
  dropout: 0.1
  targets: [query_key_value, dense, dense_h_to_4h, dense_4h_to_h]
data:
  train: configs/samples/dialogue-text.jsonl
  max_length: 512
output: runs/falcon-qlora
