"""Reference losses in dense NumPy. A representation is a vector with its bias last."""

import numpy as np
from scipy.special import expit
from warmfm_kernels.jit import kernel
from warmfm_kernels.rng import sample_integer
from warmfm_kernels.warp import KOS_GROUP_SIZE


@kernel
def sample_index(count, seed, counter):
    return sample_integer(count, seed, counter)


class ReferenceTable:
    def __init__(self, table, features, alpha, model):
        self.values, self.accumulators = (a.astype(float) for a in table.read(range(len(table))))
        self.features = np.eye(len(table)) if features is None else features.toarray()
        self.penalty = np.append(np.full(model.no_components, alpha), 0)
        self.learning_rate = model.learning_rate
        self.max_accumulator = model.max_accumulator or np.inf

    def __getitem__(self, entity):
        return self.features[entity] @ self.values

    def apply_gradient(self, entity, vector, bias):
        for row in np.flatnonzero(self.features[entity]):
            gradient = self.features[entity, row] * np.append(vector, bias)
            gradient += self.penalty * self.values[row]
            self.values[row] -= self.learning_rate * gradient / np.sqrt(self.accumulators[row])
            accumulators = self.accumulators[row] + gradient**2
            self.accumulators[row] = np.minimum(accumulators, self.max_accumulator)


def compute_score(user_vector, item_vector):
    return user_vector[:-1] @ item_vector[:-1] + user_vector[-1] + item_vector[-1]


def compute_score_gap(user_vector, item_vector, negative_vector):
    return compute_score(user_vector, item_vector) - compute_score(user_vector, negative_vector)


class ReferenceModel:
    """Each `run_*_epoch` takes (user, item, signed weight) examples, negatives and a seed."""

    def __init__(self, model, interactions, weights, user_features, item_features):
        self.model = model
        self.users = ReferenceTable(model.users, user_features, model.user_alpha, model)
        self.items = ReferenceTable(model.items, item_features, model.item_alpha, model)
        self.positives = interactions.toarray() > 0
        self.weights = weights.toarray()
        has_entry = interactions.toarray() != 0
        self.excluded = has_entry if model.loss in ("bpr", "warp-kos") else self.positives
        self.cached_item_vectors = None
        if item_features is not None:
            self.cached_item_vectors = self.items.features @ self.items.values

    def run_logistic_epoch(self, examples, negative_samples, seed):
        negatives_by_example = np.split(negative_samples, len(examples))
        for (user, item, weight), negative_items in zip(
            examples, negatives_by_example, strict=True
        ):
            self._fit_label(user, item, weight > 0, abs(weight))
            for negative_item in negative_items:
                if weight > 0 and not self.positives[user, negative_item]:
                    self._fit_label(user, negative_item, 0, weight)

    def _fit_label(self, user, item, label, weight):
        user_vector = self.users[user]
        item_vector = self.items[item]
        loss_gradient = weight * (expit(compute_score(user_vector, item_vector)) - label)
        self.users.apply_gradient(user, loss_gradient * item_vector[:-1], loss_gradient)
        self.items.apply_gradient(item, loss_gradient * user_vector[:-1], loss_gradient)

    def run_bpr_epoch(self, examples, negative_samples, seed):
        for index, (user, item, weight) in enumerate(examples):
            for negative_item in negative_samples[index : index + self.model.max_sampled][::-1]:
                if not self.excluded[user, negative_item]:
                    vectors = self.users[user], self.items[item], self.items[negative_item]
                    loss_gradient = weight * (1 - expit(compute_score_gap(*vectors)))
                    self._apply_pairwise_gradient(user, item, negative_item, vectors, loss_gradient)
                    break

    def run_warp_epoch(self, examples, negative_samples, seed):
        candidates = self._prefill_candidates(negative_samples)
        for example in examples:
            self._apply_warp_step(*example, negative_samples, candidates)

    def run_warp_kos_epoch(self, examples, negative_samples, seed):
        candidates = self._prefill_candidates(negative_samples)
        for group_start in range(0, len(examples), KOS_GROUP_SIZE):
            group = enumerate(examples[group_start : group_start + KOS_GROUP_SIZE], group_start)
            pairs = [
                (user, self._sample_kth_positive(user, index, seed)) for index, (user, *_) in group
            ]
            for user, item in pairs:
                weight = self.weights[user, item]
                self._apply_warp_step(user, item, weight, negative_samples, candidates)

    def _prefill_candidates(self, negative_samples):
        first_samples = negative_samples[: self.model.max_sampled - 1]
        return [self._refresh_item_vector(negative_item) for negative_item in first_samples]

    def _sample_kth_positive(self, user, index, seed):
        positive_items = np.flatnonzero(self.positives[user])
        max_sample_count = self.model.n
        items = self.items if self.cached_item_vectors is None else self.cached_item_vectors
        sample = [
            positive_items[sample_index(len(positive_items), seed, index * max_sample_count + i)]
            for i in range(min(max_sample_count, len(positive_items)))
        ]
        ranked = sorted(sample, key=lambda item: -compute_score(self.users[user], items[item]))
        return ranked[: self.model.k][-1]

    def _apply_warp_step(self, user, item, weight, negative_samples, candidates):
        candidates.append(self._refresh_item_vector(negative_samples[len(candidates)]))
        user_vector = self.users[user]
        item_vector = self._refresh_item_vector(item)
        for attempt_count in range(1, self.model.max_sampled + 1):
            negative_item = negative_samples[len(candidates) - attempt_count]
            vectors = user_vector, item_vector, candidates[-attempt_count]
            violates_margin = compute_score_gap(*vectors) < self.model.margin
            if violates_margin and not self.excluded[user, negative_item]:
                rank = max(1, (self.positives.shape[1] - 1) / attempt_count)
                loss_gradient = weight * min(np.log(rank), 10)
                self._apply_pairwise_gradient(user, item, negative_item, vectors, loss_gradient)
                candidates[-attempt_count] = self.items[negative_item]
                return

    def _refresh_item_vector(self, item):
        if self.cached_item_vectors is not None:
            self.cached_item_vectors[item] = self.items[item]
        return self.items[item]

    def _apply_pairwise_gradient(self, user, item, negative_item, vectors, loss_gradient):
        user_vector, item_vector, negative_vector = vectors
        self.users.apply_gradient(user, loss_gradient * (negative_vector - item_vector)[:-1], 0)
        self.items.apply_gradient(item, -loss_gradient * user_vector[:-1], -loss_gradient)
        self.items.apply_gradient(negative_item, loss_gradient * user_vector[:-1], loss_gradient)
