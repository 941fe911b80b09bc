"""What a run hands back: a Hugging Face folder or a PEFT adapter."""
