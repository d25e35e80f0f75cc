"""The core, handed arbitrary multipliers. Whatever it then claims must hold."""

import math
import operator
import random

import pytest
import torch
from exact import cube_distance, plane_distance, random_network
from helpers import linear, relu_net
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stablib
from stablib.engine.certificates.core import ellipsoid, energy, semidefinite
from stablib.engine.certificates.core.ball import BallProof
from stablib.engine.certificates.core.cases import CaseProof
from stablib.engine.certificates.core.cube import Crown, CubeProof
from stablib.engine.certificates.core.eclipse import output_gram
from stablib.engine.certificates.core.generators import first_generators
from stablib.engine.certificates.core.matrices import confirmed_top
from stablib.engine.certificates.core.sectors import Region
from stablib.engine.certificates.core.semidefinite import Multipliers, Relaxation
from stablib.engine.certificates.proof import Proof
from stablib.engine.certificates.tuning.semidefinite import Round, Tuner
from stablib.engine.network.classifier import prepare
from stablib.engine.network.layers import RELU

SEEDS, BOXES = st.integers(0, 10**6), st.sampled_from([None, (0, 1)])
WILDNESS = st.sampled_from([0, 0, 0.05, 0.5])  # the share of numbers that are nonsense
NONSENSE = torch.tensor(
    [
        0,
        -0.0,
        -1,
        -1e-3,
        -50,
        1,
        7,
        5e-324,
        1e-200,
        1e12,
        1e17,
        -1e17,
        1e200,
        math.inf,
        -math.inf,
        math.nan,
    ],
    dtype=torch.float64,
)


class Arbitrary:
    """A proposer for every part of the core. Its plausible numbers give bounds worth checking."""

    rivals = 2

    def __init__(self, seed, wildness):
        self.chance, self.wildness = random.Random(seed), wildness

    def spoiled(self, values):
        nonsense = NONSENSE[torch.randint(len(NONSENSE), values.shape)].to(values)
        return nonsense.where(torch.rand(values.shape) < self.wildness, values)

    def uniform(self, like):
        return self.spoiled(torch.rand(like.shape, dtype=like.dtype))

    def to_narrow(self, i, first, second):
        """The ellipsoid passes its reaches, which have two ends each, and CROWN its sectors."""
        count, width = (first if torch.is_tensor(first) else second).shape
        places = torch.rand(count, width * (1 + torch.is_tensor(first))).argsort()
        return self.chance.choice([None, places, places[:, :2]])

    def for_ends(self, count):
        return self

    def for_gaps(self, *_):
        return self

    def radius(self, i, region, radius):
        return self.spoiled(radius * self.chance.choice([1, 1, 0.9, 3]))

    def multipliers(self, i, region, blocks, columns):
        evenly, keep_overlap = self.chance.choices([False, True], k=2)
        relative = self.uniform(region.spread)
        return ellipsoid.Proposal(relative, lambda v, top: self.uniform(top), evenly, keep_overlap)

    def top_eigenvalue(self, gram):
        top = torch.linalg.eigvalsh(gram.nan_to_num(0, 0, 0))[:, -1:].clamp(min=1e-12)
        return self.spoiled(top * self.chance.choice([1, 1, 0.6, 0.1]))

    def at_layer(self, i, region, c):
        scale = self.uniform(self.chance.choice([c, c[:, :, :1]]))
        return c * self.uniform(c), scale * self.chance.choice([0.1, 1, 10])

    def at_input(self, g, room):
        return 10 * self.uniform(self.chance.choice([g, g[:, :, :1]]))

    def slopes(self, i, region):
        return self.uniform(region.z[:, None]), self.uniform(region.z[:, None])


def problem(seed, features, count, box, smooth=False):
    model, x = random_network(seed, features, smooth=smooth), torch.rand(count, features).double()
    return model, x, Proof.of(*prepare(model, x, box), box).points(slice(None))


def check_ball(seed, box, wildness, smooth=False):
    """Returns how much of each distance was proven."""
    model, x, points = problem(seed, 2, 4, box, smooth)
    proof = BallProof.of(points, first_generators(points.taken(torch.tensor([0]))))
    proposer = Arbitrary(seed, wildness)
    for radius in (0.01, 0.03, 0.1, 0.3, 1, 3):
        proof.attempt(torch.arange(4), proposer.spoiled(x.new_full((4,), radius)), proposer)
    assert (proof.radius <= plane_distance(model, x, box, 1.05 * proof.radius.clamp(max=10))).all()
    return proof.radius


@settings(max_examples=40)
@given(SEEDS, BOXES, WILDNESS, st.booleans())
def test_no_proposal_proves_too_large_a_ball(seed, box, wildness, smooth):
    check_ball(seed, box, wildness, smooth)


def test_plausible_proposals_do_prove_something():
    assert all((check_ball(seed, None, 0) > 0).all() for seed in range(3))


@pytest.mark.parametrize("fault", ["no widening", "no offset"])
def test_a_wrong_line_in_the_core_is_caught(fault, monkeypatch):
    if fault == "no widening":
        monkeypatch.setattr(ellipsoid, "_widen", lambda *_: None)
        monkeypatch.setattr(ellipsoid, "lone", lambda *_: [])
    else:
        true = energy.Rise
        monkeypatch.setattr(energy, "Rise", lambda a, b, c: true(0 * a, b, 0 * c))
    with pytest.raises(AssertionError):
        for seed in range(30):
            check_ball(seed, None, 0)


@settings(max_examples=20)
@given(SEEDS, BOXES, WILDNESS)
def test_no_proposal_proves_too_large_a_cube(seed, box, wildness):
    model, x, points = problem(seed, 3, 1, box)
    exact, proposer = cube_distance(model, x[0], box), Arbitrary(seed, wildness)
    proof = CubeProof(points, x.new_zeros(1))
    for share in (0.01, 0.3, 0.9, 1.01, 2):
        proof.attempt(torch.tensor([0]), x.new_tensor([share * exact]), proposer)
    assert min(proof.radius, 2) <= exact + 1e-5
    assert wildness or proof.radius > 0
    if exact < 2:  # the integer program looks no farther
        crown = Crown.within(points, x.new_tensor([1.001 * exact + 1e-5]), proposer)
        cases = CaseProof.of(crown, points.gaps)
        neurons = sum(region.z.shape[1] for region in crown.regions.values())
        for _ in range(7):
            for _ in range(5):
                cases.attempt(lambda i, c: c * proposer.uniform(c) + torch.randn_like(c) / 4)
            assert not cases.proven
            cases.split(torch.randint(-1, neurons + 1, cases.point.shape), torch.tensor([False]))


@given(SEEDS, WILDNESS, st.sampled_from([0.1, 1, 100]))
def test_no_multipliers_give_too_small_a_lipschitz_constant(seed, wildness, size):
    torch.manual_seed(seed)
    first, second, last = (torch.randn(*shape).double() for shape in ((3, 4), (3, 3), (2, 3)))
    multipliers = Arbitrary(seed, wildness).spoiled(size * torch.randn(2, 4).double())
    gram = output_gram(first @ first.T, [second, last], list(multipliers))
    patterns = torch.cartesian_prod(*[torch.tensor([0.0, 1.0]).double()] * 6)[:, None]
    jacobians = (last * patterns[..., :3]) @ (second * patterns[..., 3:]) @ first
    excess = gram - jacobians @ jacobians.mT
    assert torch.linalg.eigvalsh(excess).min() >= -1e-9 * gram.trace()


@pytest.mark.parametrize("guess", [*NONSENSE.tolist(), 1.4, 2.9, 3])
def test_no_guess_is_confirmed_below_the_top_eigenvalue(guess):
    gram = torch.tensor([[[2.0, 1], [1, 2]]]).double()
    top = confirmed_top(gram, gram.new_tensor([[guess]]))
    assert top >= 3 if 1.5 < guess < math.inf else top.isnan()


def one_neuron(shift, scale, lead, box):
    """At x = 0, the gap lead + scale · relu(x + shift) closes at a distance of ½."""
    model = nn.Sequential(linear([[1]], [shift]), nn.ReLU(), linear([[scale], [0]], [lead, 0]))
    return Proof.of(*prepare(model.double(), torch.zeros(1, 1).double()), box).points(slice(None))


@pytest.mark.parametrize("number", NONSENSE.tolist())
@pytest.mark.parametrize("place", ["λ", "share", "μ", "b", "slope", "radius"])
def test_one_extreme_number_among_plain_ones_proves_nothing_false(place, number):
    def chosen(name, plain, like):
        return torch.full_like(like, number if name == place else plain)

    class Plain(Arbitrary):
        def radius(self, i, region, radius):
            return radius

        def multipliers(self, i, region, blocks, columns):
            relative = chosen("λ", 1, region.spread)
            return ellipsoid.Proposal(relative, lambda v, top: chosen("share", 0.5, top))

        def at_layer(self, i, region, c):
            return chosen("b", 0, c), chosen("μ", 1, c)

        def slopes(self, i, region):
            return chosen("slope", 1, region.z[:, None]), torch.ones_like(region.z[:, None])

    for case in ((0, -1, 0.5, None), (1, 1, -0.5, None), (1, 1, -0.5, (-0.7, math.inf))):
        points = one_neuron(*case)
        radius = chosen("radius", 100, points.gaps[:, 0])
        for proof in (
            BallProof.of(points, first_generators(points)),
            CubeProof(points, radius.new_zeros(1)),
        ):
            proof.attempt(torch.tensor([0]), radius, Plain(0, 0))
            assert proof.radius <= 0.5 + 1e-12


@pytest.mark.parametrize(
    ("where", "argument"),
    [
        ("lipschitz.tuned_multipliers", 0),
        ("tuning.trial.Trial.for_gaps", 4),
        ("tuning.trial.Trial.multipliers", 4),
        ("tuning.energy.Choices.at_layer", 3),
        ("tuning.ball.search", 1),
    ],
)
def test_tuning_that_changes_what_it_was_handed_is_stopped(where, argument, monkeypatch):
    true = operator.attrgetter(where)(stablib.engine.certificates)

    def careless(*given):
        given[argument].detach().mul_(2)
        return true(*given)

    monkeypatch.setattr(f"stablib.engine.certificates.{where}", careless)
    with pytest.raises(RuntimeError, match="tuning changed a tensor"):
        stablib.certified_radius(relu_net((4, 8, 8, 3)), torch.rand(2, 4))


def check_relaxation(seed, box, wildness, spoil=1.0):
    """Spoil tuned multipliers, which are near the edge of what holds. Returns the share proven."""
    torch.manual_seed(seed)
    model, x = relu_net((2, 6, 6, 3), seed).double(), torch.rand(3, 2).double()
    points, noise = (
        Proof.of(*prepare(model, x, box), box).points(slice(None)),
        Arbitrary(seed, wildness),
    )
    proof = BallProof.of(points, first_generators(points))
    exact = plane_distance(model, x, box, x.new_full((3,), 3))

    class Spoiling(Tuner):
        def choose(self, relaxation, rows):
            multipliers, at = super().choose(relaxation, rows)
            factors = (
                spoil ** torch.randn(()) * (1 + wildness * torch.randn_like(m)) for m in multipliers
            )
            spoiled = [noise.spoiled(m * f) for m, f in zip(multipliers, factors, strict=True)]
            return Multipliers(*spoiled), noise.spoiled(
                at * noise.chance.choice([1, 0.9]) if wildness else at
            )

    def relaxer(held, reached):
        return Spoiling(held, 1 / reached, Round(15, 0))

    proof.attempt(torch.arange(3), 1.2 * exact.clamp(max=2), Arbitrary(0, 0), relaxer)
    assert (proof.radius <= exact).all()
    return proof.radius / exact


@settings(max_examples=12)
@given(SEEDS, BOXES, st.sampled_from([0, 0.003, 0.05]), st.sampled_from([1, 1.3]))
def test_no_multipliers_make_the_semidefinite_bound_false(seed, box, wildness, spoil):
    check_relaxation(seed, box, wildness, spoil)


def test_a_semidefinite_bound_that_is_not_concave_is_refused(monkeypatch):
    """At x = 0 the bound's gradient vanishes, so only the check of concavity can object."""
    points = one_neuron(-0.25, -2, 0.5, None)
    reach = torch.ones(1, 1).double()
    region = Region.of(RELU, points.values[1], -reach, reach)
    relaxation, one = Relaxation(points, {2: region}, None), reach[:, None]
    rows = points.rivals(torch.zeros(1, 1).long())

    def proven(ball):
        proposal = Multipliers(ball * one, 0 * one, 8 * one, 0 * one, 0 * one, 0 * one, 0 * one)
        return semidefinite.rise_of(relaxation, rows, proposal, one.new_zeros(1, 1, 2)).reaching(
            points.gaps
        )

    # 2 relu(u - ¼) ≤ 2 u², with equality at u = ½.
    assert proven(2.02).item() == pytest.approx(0.5 / 1.01**0.5) and proven(1.99) == 0
    monkeypatch.setattr(semidefinite, "_is_concave", lambda *_: torch.tensor([True]))
    assert proven(1.9) > 0.5
