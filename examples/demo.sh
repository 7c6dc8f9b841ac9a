#!/usr/bin/env bash
# Both jobs on synthetic data, with nothing to download. `make demo` runs this.
set -euo pipefail
out="demo/$(date +%Y%m%d-%H%M%S)"

python -m dior.data.synthetic "$out/patches"
dior fit --data.source "$out/patches/patches.csv" --data.grades '[benign,low_grade,high_grade,carcinoma]' \
    --model.backbone test_resnet --model.pretrained false --model.image_size 64 --model.lr 3e-3 \
    --model.schedule cosine --data.augment flips --trainer.max_epochs 8 --trainer.default_root_dir "$out/run"
dior test --ckpt_path "$out/run/best.ckpt" --data.source "$out/patches/patches.csv" --output "$out/test"

python -c "import biasselect; biasselect.make_cohort().save('$out/cohort')"
biasselect select "$out/cohort/features.npz" --labels "$out/cohort/slides.csv" --out "$out/selection"
biasselect apply "$out/selection/selection.json" "$out/cohort/features.npz" --out "$out/selection/selected.csv"

cat <<END

The data was synthetic. The results are in $out:
  run/best.ckpt             the grader
  test/report.html          its test report
  selection/selection.json  the chosen features
  selection/selected.csv    the cohort with only those
END
