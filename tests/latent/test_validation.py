from cfxlab.latent.validation import BalancedAccuracy


def test_balanced_accuracy_majority_class_predictor_is_at_chance():
    accuracy = BalancedAccuracy.from_predictions([0] * 95 + [1] * 5, [0] * 100)
    assert accuracy == BalancedAccuracy(0.5, 0.5)
    assert not accuracy.is_sufficient


def test_balanced_accuracy_halfway_from_chance_is_sufficient():
    assert BalancedAccuracy.from_predictions([0, 0, 1, 1], [0, 0, 1, 0]).is_sufficient
    assert not BalancedAccuracy(0.44, 1 / 3).is_sufficient
