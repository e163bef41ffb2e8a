"""A model that acts: it calls tools, reads their results, and goes on. Read episode.py first, and then agent.py."""
