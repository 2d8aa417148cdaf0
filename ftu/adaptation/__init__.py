"""Self-training: learning from another laboratory's unlabelled images."""
