"""Fine-tune a classifier, or train one from scratch.

accelerate launch finetune/classify.py --init runs/mae --data labelled --out runs/classify
"""

from maekit import classify

if __name__ == "__main__":
    classify.main()
