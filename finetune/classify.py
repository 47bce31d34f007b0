"""Fine-tune a classifier, or train one from scratch.

accelerate launch finetune/classify.py --init runs/mae --data labelled --out runs/classify
"""

from maekit.__main__ import launch

if __name__ == "__main__":
    launch("classify")  # its code is in src/maekit/finetune/classify.py
