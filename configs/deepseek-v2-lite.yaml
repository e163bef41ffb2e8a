# QLoRA on a mixture of experts with latent attention. Every expert is stored in 4 bits.
# These targets adapt attention alone. `lora.targets=all` gives each of the 1,664 routed experts adapters too.
model:
  name: deepseek-ai/DeepSeek-V2-Lite-Chat
  quantize: nf4
lora:
  targets: [q_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj]
data:
  train: configs/samples/instructions.jsonl
  prompt: "{instruction}\n\n{input}"
  response: "{output}"
output: runs/deepseek-v2-lite
