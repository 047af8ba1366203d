"""Which inputs a model uses: by gradient (saliency) and by replacing them (ablation)."""
