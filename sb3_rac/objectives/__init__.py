"""What training optimizes: returns, losses, the temperature and the value scale."""
