"""Transfer between bulk studies: python benchmarks/cohorts.py DATA [METHOD] [PART ...].

transfer    `auroc` and balanced `accuracy` of a classifier that learns from the other studies' embedding, in
            a study that neither it nor the embedding was fitted on. `study accuracy` is the balanced
            accuracy above chance with which the better of two classifiers tells the fitted studies apart.
            `unseen` is the same among rows that the fit did not see, half of each study. Neither is the
            audit's leakage.
deployment  Does a patient's result depend on who else is in the call? The balanced accuracy in a left-out
            study that is mapped `whole`, `skewed` (each class in a call where it makes up nine tenths), or
            `single` (one sample a call).
age         With age as the confounder of gliomas: its R² under two probes, and the AUROC of the subtype.

By default every part runs that suits the method.
"""

from collections.abc import Callable

import anndata as ad
import numpy as np
import pandas as pd
from common import VARIANTS, command_line, fitted, markdown, unlabelled, with_mean
from real_data import bulk, read
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict, cross_val_score

import adae

BENCHMARK = ["breast_3study", "cfdna_griffin", "crc_microbiome", "tb_rnaseq_counts"]
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)
NUMBER_FOLDS = KFold(5, shuffle=True, random_state=0)
MIN_CLASS, N_SINGLES = 10, 15
OPTIONS = VARIANTS | {"adae_protect": {"protect": "label"}, "adae_same_mix": {}}

Mapper = Callable[[ad.AnnData], np.ndarray]


def fit_adae(method: str, reference: ad.AnnData) -> tuple[np.ndarray, Mapper]:
    """The reference's embedding, and a function that embeds one call of new samples."""
    embedding, model = fitted(reference, **OPTIONS[method]), adae.Model.from_anndata(reference)
    mapping = {"composition": "reference"} if method == "adae_same_mix" else {}

    def transform(query: ad.AnnData) -> np.ndarray:
        return adae.tl.transform(unlabelled(query), model, copy=True, **mapping).obsm["X_adae"]

    return embedding, transform


def fit_pca(method: str, reference: ad.AnnData) -> tuple[np.ndarray, Mapper]:
    """Like `fit_adae`. Genes are scaled by the reference alone, so that one sample can be mapped."""
    values = pd.DataFrame(reference.X)
    inside = (values - values.groupby(reference.obs["batch"].to_numpy()).transform("mean")).to_numpy()
    spread = np.sqrt(inside.var(0) + inside.var(0).mean())
    training = {"pca": reference.X, "centred_pca": inside}[method] / spread
    axes = PCA(50, random_state=0).fit(training)
    centred = method == "centred_pca"

    def transform(query: ad.AnnData) -> np.ndarray:
        return axes.transform((query.X - centred * query.X.mean(0)) / spread)

    return axes.transform(training), transform


def embed(method: str, source: ad.AnnData, train: np.ndarray) -> np.ndarray:
    """Fit on the rows in `train` and embed every row, without labels."""
    if method in VARIANTS:
        known, transform = fit_adae(method, unlabelled(source[train]))
        embedding = np.empty((source.n_obs, known.shape[1]))
        embedding[train] = known
        if not train.all():
            embedding[~train] = transform(source[~train])
        return embedding
    values, overall = source.X.copy(), source.X.std(0)
    if method != "pca":
        for rows in source.obs.groupby("batch", observed=True).indices.values():
            seen = values[rows[train[rows]] if train[rows].any() else rows]
            spread = {"centred_pca": 1, "standardised_pca": seen.std(0) + 0.05 * overall}
            values[rows] = (values[rows] - seen.mean(0)) / spread[method]
    values = np.clip((values - values[train].mean(0)) / (values[train].std(0) + 1e-6), -10, 10)
    return PCA(50, random_state=0).fit(values[train]).transform(values)


def study_accuracy(embedding: np.ndarray, batch: np.ndarray) -> float:
    probes = (
        LogisticRegression(class_weight="balanced", max_iter=500),
        RandomForestClassifier(200, class_weight="balanced", min_samples_leaf=3, random_state=0),
    )
    guesses = [cross_val_predict(p, embedding / embedding.std(), batch, cv=FOLDS) for p in probes]
    return max(balanced_accuracy_score(batch, guess, adjusted=True) for guess in guesses)


def study_accuracies(method: str, adata: ad.AnnData) -> dict[str, float]:
    batch = adata.obs["batch"].cat.codes.to_numpy()
    half = pd.Series(batch).groupby(batch).cumcount().to_numpy() % 2 == 0
    return {
        "study accuracy": study_accuracy(embed(method, adata, np.ones(adata.n_obs, bool)), batch),
        "unseen": study_accuracy(embed(method, adata, half)[~half], batch[~half]),
    }


def transfer(method: str, adata: ad.AnnData) -> dict[str, float]:
    batch, label = (adata.obs[key].cat.codes.to_numpy() for key in ("batch", "label"))
    auroc, accuracy = [], []
    for study in np.unique(batch):
        train, test = batch != study, (batch == study) & (label >= 0)
        if len(set(label[test])) < 2:
            continue
        embedding = embed(method, adata, train)
        embedding = (embedding - embedding[train].mean(0)) / embedding[train].std()
        known = train & (label >= 0)
        classifier = LogisticRegressionCV(
            Cs=np.logspace(-4, 1, 6), class_weight="balanced", scoring="neg_log_loss", cv=FOLDS, max_iter=300
        ).fit(embedding[known], label[known])
        auroc.append(roc_auc_score(label[test], classifier.decision_function(embedding[test])))
        accuracy.append(balanced_accuracy_score(label[test], classifier.predict(embedding[test])))
    return {"auroc": np.mean(auroc), "accuracy": np.mean(accuracy)} | study_accuracies(method, adata)


def deploy(method: str, reference: ad.AnnData, study: ad.AnnData) -> dict[str, float]:
    embedding, transform = (fit_adae if method in OPTIONS else fit_pca)(method, reference)
    classifier = LogisticRegression(C=0.03, class_weight="balanced", max_iter=300)
    classifier.fit(embedding / embedding.std(), reference.obs["label"].to_numpy(str))
    label = study.obs["label"].to_numpy(str)

    def is_right(rows: np.ndarray) -> np.ndarray:
        return classifier.predict(transform(study[rows].copy()) / embedding.std()) == label[rows]

    whole, by_class = is_right(np.arange(study.n_obs)), []
    for name in np.unique(label):
        own, others = np.flatnonzero(label == name), np.flatnonzero(label != name)
        skewed = is_right(np.r_[own, others[: max(len(own) // 9, 1)]])[: len(own)]
        single = [is_right(own[[i]])[0] for i in range(min(len(own), N_SINGLES))]
        by_class.append({"whole": whole[own].mean(), "skewed": skewed.mean(), "single": np.mean(single)})
    return pd.DataFrame(by_class).mean().to_dict()


def deployment(method: str, adata: ad.AnnData) -> dict[str, float]:
    adata, studies = adata[adata.obs["label"].notna()], []
    for name, counts in pd.crosstab(adata.obs["batch"], adata.obs["label"]).iterrows():
        if counts.min() >= MIN_CLASS:
            is_new = (adata.obs["batch"] == name).to_numpy()
            studies.append(deploy(method, adata[~is_new].copy(), adata[is_new].copy()))
    return pd.DataFrame(studies).mean().to_dict()


def age(method: str, adata: ad.AnnData) -> dict[str, float]:
    adata = adata[adata.obs["age"].notna()].copy()
    if method == "pca":
        points = PCA(50, random_state=0).fit_transform(adata.X)
    else:
        points = fitted(adata, "age", **VARIANTS[method])
    probes = {
        "ridge R²": RidgeCV(np.logspace(-2, 5, 8)),
        "forest R²": RandomForestRegressor(50, min_samples_leaf=5, max_features=0.3, random_state=0),
    }
    scores = {
        name: cross_val_score(probe, points, adata.obs["age"], cv=NUMBER_FOLDS).mean()
        for name, probe in probes.items()
    }
    scaled, subtype = (points - points.mean(axis=0)) / points.std(), adata.obs["label"].cat.codes
    classifier = LogisticRegression(C=0.1, max_iter=999)
    auroc = cross_val_score(classifier, scaled, subtype, cv=FOLDS, scoring="roc_auc")
    return scores | {"subtype AUROC": auroc.mean()}


#: Each part's measure, loader, data sets and methods.
PARTS = {
    "transfer": (transfer, bulk, BENCHMARK, [*VARIANTS, "pca", "centred_pca", "standardised_pca"]),
    "deployment": (deployment, bulk, BENCHMARK, [*OPTIONS, "pca", "centred_pca"]),
    "age": (age, read, ["tcga_glioma_methylation", "tcga_glioma"], [*VARIANTS, "pca"]),
}

if __name__ == "__main__":
    arguments = command_line(__doc__, [*OPTIONS, "pca", "centred_pca", "standardised_pca"], PARTS)
    suited = [part for part, (*_, methods) in PARTS.items() if arguments.method in methods]
    if set(arguments.parts) - set(suited):
        raise SystemExit(f"{arguments.method} has only these parts: {', '.join(suited)}.")
    for part in arguments.parts or suited:
        measure, load, names, _ = PARTS[part]
        rows = {
            name: measure(arguments.method, load(arguments.data, name)) for name in arguments.sets or names
        }
        print(markdown(with_mean(rows), part), end="\n\n", flush=True)
