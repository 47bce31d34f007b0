"""Building timm backbones, reading foreign weights and saving model folders."""
