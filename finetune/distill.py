"""DeiT distillation.

accelerate launch finetune/distill.py --teacher runs/classify --data labelled --unlabeled shards/photos
"""

from maekit import distill

if __name__ == "__main__":
    distill.main()
