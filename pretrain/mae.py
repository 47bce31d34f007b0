"""MAE pretraining of a ViT.

accelerate launch pretrain/mae.py --config vit_base --data shards/photos --out runs/mae
"""

from maekit.__main__ import launch

if __name__ == "__main__":
    launch("mae")  # its code is in src/maekit/pretrain/mae.py
