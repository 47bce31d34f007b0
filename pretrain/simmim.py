"""SimMIM pretraining of a Swin.

accelerate launch pretrain/simmim.py --config swin_tiny --data shards/photos --out runs/simmim
"""

from maekit import simmim

if __name__ == "__main__":
    simmim.main()
