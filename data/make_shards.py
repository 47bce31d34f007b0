"""Pack images into WebDataset shards.

python data/make_shards.py --data photos --out shards/photos
"""

from maekit.__main__ import launch

if __name__ == "__main__":
    launch("shard")  # its code is in src/maekit/commands/shard.py
