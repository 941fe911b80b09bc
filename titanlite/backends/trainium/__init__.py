"""AWS Trainium: neuronx-distributed on XLA, and native TorchNeuron."""
