"""DeiT distillation.

accelerate launch finetune/distill.py --teacher runs/classify --data labelled --unlabeled shards/photos
"""

from maekit.__main__ import launch

if __name__ == "__main__":
    launch("distill")  # its code is in src/maekit/finetune/distill.py
