# QLoRA on a checkpoint that is already stored in 4 bits, with reasoning traces.
# Elsewhere this job has failed with a matmul of 2158x4096 by 1x8388608: the packed bytes, taken for a matrix.
model:
  name: unsloth/DeepSeek-R1-Distill-Llama-8B-bnb-4bit
data:
  train: configs/samples/reasoning.jsonl
  max_length: 4096
output: runs/packed-weight
