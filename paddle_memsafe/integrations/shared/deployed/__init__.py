"""What the adapters for deployed models share. Those models are exported programs that run on Paddle Inference."""
