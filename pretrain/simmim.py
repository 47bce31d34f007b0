"""SimMIM pretraining of a Swin.

accelerate launch pretrain/simmim.py --config swin_tiny --data shards/photos --out runs/simmim
"""

from maekit.__main__ import launch

if __name__ == "__main__":
    launch("simmim")  # its code is in src/maekit/pretrain/simmim.py
