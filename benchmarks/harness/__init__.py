"""What compare.py and gpu_report.py share: the job, the peers, and running each trainer in a process of its own."""
