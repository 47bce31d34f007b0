"""MAE pretraining of a ViT.

accelerate launch pretrain/mae.py --config vit_base --data shards/photos --out runs/mae
"""

from maekit import mae

if __name__ == "__main__":
    mae.main()
