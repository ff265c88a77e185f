"""Which links and ranks `ll-ep qualify` accuses, on simulated clusters."""

import itertools

import numpy as np
import pytest

from ll_ep._cli.qualify.links import _defects, rounds_of_all_pairs
from ll_ep._cli.qualify.survey import Reading, Survey, Time

BYTES = 4_000_000


class Cluster:
    """Nodes whose own links have ten times the rate. A ping across racks takes a fifth longer."""

    def __init__(self, rng, ranks=32, node_ranks=8, noise=0.03):
        self.rng, self.ranks, self.noise = rng, ranks, noise
        nodes = np.arange(ranks) // node_ranks
        self.mapped = nodes[:, None] == nodes
        self.ping = np.where(self.mapped, 14.0, 40.0 + 8 * (nodes[:, None] // 2 != nodes // 2))
        self.transfer = np.where(self.mapped, 9.0, 90.0)
        self.slowdown = lambda number, link: 1

    def _time(self, microseconds):
        samples = microseconds * (1 + self.rng.exponential(self.noise, 5))
        return Time(samples.min(), np.sort(samples)[2])

    def _read(self, number, link):
        ping, factor = self.ping[link], self.slowdown(number, link)
        bulk = ping + self.transfer[link]
        return Reading(*link, self._time(factor * ping), self._time(factor * bulk))

    def survey(self):
        survey = Survey(np.where(self.mapped, "mapped", "put"), BYTES)
        for pairs in itertools.chain(rounds_of_all_pairs(self.ranks), survey.rounds_of_suspects()):
            links = [link for pair in pairs for link in (pair, pair[::-1])]
            survey.add([self._read(survey.rounds, link) for link in links], [])
        return survey

    def accused(self):
        return [
            (each.defects[0].problem, each.rank, {defect.link for defect in each.defects})
            for each in self.survey().findings()
        ]


@pytest.mark.parametrize("ranks", [2, 3, 8, 255, 256])
def test_each_pair_meets_once_and_a_rank_has_one_partner_at_a_time(ranks):
    rounds = list(rounds_of_all_pairs(ranks))
    assert len(rounds) == ranks - 1 + ranks % 2
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(ranks), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


def test_the_figures_are_those_of_the_links(rng):
    cluster = Cluster(rng, noise=0)
    figures = cluster.survey().as_json()
    assert figures["latency_us"][0][:2] == [None, 7] and figures["latency_us"][0][31] == 24
    assert figures["gb_per_s"][9][0] == pytest.approx(BYTES / 90e3, abs=1e-3)
    assert figures["kinds"]["mapped"]["pairs"] == 4 * 28


@pytest.mark.parametrize("noise", [0.03, 1.0])
def test_neither_kinds_of_link_nor_noise_are_accused(rng, noise):
    assert Cluster(rng, noise=noise).accused() == []


def test_a_round_that_was_disturbed_is_not_held_against_its_links(rng):
    cluster = Cluster(rng)
    cluster.slowdown = lambda number, link: 10 if number == 5 else 1
    assert cluster.accused() == []


def test_nor_is_a_disturbance_that_begins_late_and_lasts(rng):
    cluster = Cluster(rng)
    cluster.slowdown = lambda number, link: 10 if number >= 28 else 1
    assert cluster.accused() == []


def test_one_direction_at_half_its_rate_is_named(rng):
    cluster = Cluster(rng)
    cluster.transfer[20, 3] *= 2
    assert cluster.accused() == [("bandwidth", None, {(20, 3)})]


def test_a_slow_mapped_link_is_named_though_it_beats_every_put(rng):
    cluster = Cluster(rng)
    cluster.ping[[1, 5], [5, 1]] = 35
    assert cluster.accused() == [("latency", None, {(1, 5)})]


@pytest.mark.parametrize(("ranks", "node_ranks"), [(4, 2), (32, 8)])
def test_a_slow_nic_is_one_finding_that_names_its_rank(rng, ranks, node_ranks):
    cluster = Cluster(rng, ranks, node_ranks)
    peers = np.flatnonzero(~cluster.mapped[1]).tolist()
    cluster.transfer[1, peers] = cluster.transfer[peers, 1] = 200
    links = {link for peer in peers for link in ((1, peer), (peer, 1))}
    assert cluster.accused() == [("bandwidth", 1, links)]
    assert cluster.survey().rounds < ranks + 10  # two links that are timed again prove it


def test_wrong_rows_are_laid_to_the_direction_that_spoilt_them():
    def links(wrong_on_0, wrong_on_1):
        readings = [Reading(0, 1, wrong=wrong_on_0), Reading(1, 0, wrong=wrong_on_1)]
        return [defect.link for defect in _defects(readings)]

    assert links({"combine": "sum"}, {"dispatch": "row"}) == [(0, 1)]
    assert links({"combine": "sum"}, {}) == [(1, 0)]
    assert links({"dispatch": "row"}, {"dispatch": "row"}) == [(1, 0), (0, 1)]


def test_a_fault_on_every_link_is_one_finding_that_blames_no_rank():
    survey = Survey(np.full((6, 6), "put"), BYTES)
    for pairs in rounds_of_all_pairs(6):
        links = [link for pair in pairs for link in (pair, pair[::-1])]
        readings = [Reading(*link, error="gave up") for link in links]
        survey.add(readings, list(_defects(readings)))
    (finding,) = survey.findings()
    assert finding.rank is None and len(finding.defects) == 15
    assert survey.as_json()["kinds"] == {}
