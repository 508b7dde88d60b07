"""What only convolutional networks need."""
