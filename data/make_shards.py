"""Pack images into WebDataset shards.

python data/make_shards.py --data photos --out shards/photos
"""

from maekit import shard

if __name__ == "__main__":
    shard.main()
