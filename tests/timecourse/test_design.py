"""Times, conditions, replicates and blocks: from names, a sample sheet or obs."""

import io
import pickle
import re
from itertools import product

import numpy as np
import pandas as pd
import pytest

import exprmix as em
from exprmix._core.messages import capture_messages, suppress_messages
from exprmix.design.columns import read_time_column
from exprmix.design.sheets import infer_design, join_sheet, select_columns


def expand_names(text):
    """Return the names that `text` abbreviates: {WT|KO}_0h is WT_0h and KO_0h, and ~ is a space."""
    pieces = ([piece.split("|") for piece in re.split("[{}]", word)] for word in text.split())
    return ["".join(name).replace("~", " ") for choices in pieces for name in product(*choices)]


def read_design(names, sheet=None, *, obs=None, time_key=None, condition_key=None, block_key=None, notes=None):
    obs = pd.DataFrame(obs, pd.Index(expand_names(names) if isinstance(names, str) else names))
    with capture_messages(silent=True) as messages:
        if sheet is not None:
            obs = join_sheet(obs.index, sheet)[1]
        design = infer_design(obs, time_key, condition_key, sheet is not None, block_key)
    if notes is not None:
        notes += messages
    return design


def read_sheet_design(columns, **options):
    sheet = pd.DataFrame(
        {key: expand_names(cells) if isinstance(cells, str) else cells for key, cells in columns.items()}
    )
    names = [f"GSM{1000 + row}" for row in sheet.index]
    return read_design(names, sheet.assign(sample=names), **options)


def format_design(design):
    """Return the sorted times of `design`, and then its conditions."""
    labels = design.stages or [f"{time:g}{design.unit}" for time in design.times]
    times = dict.fromkeys(label for _, label in sorted(zip(design.times, labels, strict=True)))
    return " | ".join(filter(None, [" ".join(times), ", ".join(dict.fromkeys(design.conditions))]))


def parse_suggested_sheet(error):
    return pd.read_csv(io.StringIO(str(error).split("\n\n")[1]), dtype=str, keep_default_na=False)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("10 2 1.5 -5", "-5 1.5 2 10"),
        ("1 2 3", "1 2 3"),
        ("1e-05 0.1 0.2 2.4e1", "1e-05 0.1 0.2 24"),
        ("T1 T10 T2", "1 2 10"),
        ("X0 X15 X5", "0 5 15"),
        ("0 15min 1hour 6hours 15hours", "0h 0.25h 1h 6h 15h"),
        ("0h 6h D1 D3", "0d 0.25d 1d 3d"),
        ("0h 0,5h 1h 1,5h", "0h 0.5h 1h 1.5h"),
        ("WT_{0h|0_5h|1h|1_5h}_{1|2}", "0h 0.5h 1h 1.5h"),
        ("{1|2}_{0|5|10}h", "0h 5h 10h"),
        ("0h 1h30min 2h30", "0h 1.5h 2.5h"),
        ("0:00 0:30 1:00", "0 0.5 1"),
        ("day{0|14|3}", "0d 3d 14d"),
        ("day{-1|0|1}", "-1d 0d 1d"),
        ("day-{1|3|7}", "1d 3d 7d"),
        ("{6|8}_weeks_{1|2}", "6weeks 8weeks"),
        ("{1|2}_day_{0|3|7}", "0d 3d 7d"),
        ("E10.5 E8.5 E12.5", "8.5 10.5 12.5"),
        ("{P10|E14|P0|E18|P4}_{1|2}", "E14 E18 P0 P4 P10"),
        ("CT{2|4|10}.{1|2}", "2 4 10"),
        ("15 15 30 30", "15 30"),
        ("2 2.1 4 4.1", "2 4"),
        ("0h 0h.1 6h 6h-1", "0h 6h"),
        ("{0|6}h{_rep1|_rep2}", "0h 6h"),
        ("{0|6}h{A|B}", "0h 6h"),
        ("{0|6|12}_{1|2}", "0 6 12"),
        ("D{0|3|7}R{1|2}", "0d 3d 7d"),
        ("S1_0h S2_0h S3_4h S4_4h", "0h 4h"),
        ("QX-03-2DPI_S3 QX-04-2DPI_S4 QX-05-10DPI_S5 QX-06-10DPI_S6", "2d 10d"),
        ("alpha{0|7|14}", "0 7 14"),
        ("{WT|KO}-{0|2}h", "0h 2h | WT, KO"),
        ("{WT|KO}{0|6}h", "0h 6h | WT, KO"),
        ("{WT|KO}{1|2}_{0|6}h", "0h 6h | WT, KO"),
        ("{WT|KO}~{0|6}~h~rep~{1|2}", "0h 6h | WT, KO"),
        ("/data/run1/{WT|KO}_{0|6}h_R{1|2}.sorted.bam", "0h 6h | WT, KO"),
        ("{WT|mut}_{2.5|3}_B{1|2}", "2.5 3 | WT, mut"),
        ("cdc15_10 cdc15_30 cdc28_0 cdc28_10", "0 10 30 | cdc15, cdc28"),
        ("{0|6}h_{B6|S129}", "0h 6h | B6, S129"),
        ("{N2|daf2|runx}_day{1|5}", "1d 5d | N2, daf2, runx"),
        ("{MCF7|T47D}_{0|6}h", "0h 6h | MCF7, T47D"),
        ("{Col-0|Ler}_{0|6}h_{1|2}", "0h 6h | Col_0, Ler"),
        ("CD4{+|-}_{0|6}h", "0h 6h | CD4+, CD4-"),
        ("p53{+/+|-/-}_{0|6}h", "0h 6h | p53+/+, p53-/-"),
        ("{0|10}uM_{0|6}h", "0h 6h | 0uM, 10uM"),
        ("{QN|J27|E58}_D{0|1|3}_{1|2|3}", "0d 1d 3d | QN, J27, E58"),
        ("0h {LPS|mock}_{2|4}h", "0h 2h 4h | , LPS, mock"),
        ("naive_0h {LPS|mock}_{2|4}h", "0h 2h 4h | naive, LPS, mock"),
        ("pupa egg adult larva", "egg larva pupa adult"),
        ("{post|pre}_rep{1|2}", "pre post"),
        ("star/{0|6}h_rep{1|2}Aligned.sortedByCoord.out.bam", "0h 6h"),
        ("star.{0|6}h_{WT|KO}_{1|2}ReadsPerGene.out.tab", "0h 6h | WT, KO"),
        ("{0|6}h_{WT|KO}Aligned.toTranscriptome.out.bam", "0h 6h | WT, KO"),
        ("{WT|KO}_{0|6}dAligned.out.bam", "0d 6d | WT, KO"),
        ("day{0|6}_r{1|2}sorted.bam", "0d 6d"),
        ("{0|6|12}Hours", "0h 6h 12h"),
        ("{0|6|12}minutes", "0min 6min 12min"),
        ("zygote 2cell 4cell morula", "zygote 2cell 4cell morula"),
        ("{bud|bloom|seed}_rep{1|2}", "bud bloom seed"),
    ],
)
def test_unambiguous_names_are_parsed(names, expected):
    assert format_design(read_design(names)) == expected


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("GSM123456 GSM123459 GSM123457", "give no times"),
        ("Sample_{5|20|10|15}", "give no times"),
        ("mouse_{12|18|30}", "give no times"),
        ("{A|B}{1|2|3}", "give no times"),
        ("A B C D", "give no times"),
        ("0h 1h 2h input", "but not 'input'"),
        ("QX-01-naive_S1 QX-02-2DPI_S2 QX-03-10DPI_S3", "but not 'QX-01-naive_S1'"),
        ("5 1h 2d", "'5' has none"),
        ("1w 1m 3m", "minutes or months"),
        ("20:00 23:00 02:00", "midnight"),
        ("{WT|KO}_{1|2|3}", "could number the samples"),
        ("D{1|2|3}", "could number the samples"),
        ("{101|205|317}_{pre|post}", "could number the samples"),
        ("24h_{0|10|100}", "could number the samples"),
        ("{WT|KO}_rep{1|2}", "seem to name conditions"),
        ("{root|leaf}_{young|old}", "which is the stage"),
        ("{bud|bloom|seed}_{1|2}", "Either the words are stages"),
        ("P{3|7|12}_{tumour|normal}", "could number the samples"),
        ("H{1|9}_{1|2}", "could number the samples"),
        ("{1|2}_{0|5}h", "1.0 and 1.5"),
        ("WT{-30|0|30}min", "but not"),
        ("HCT116{0|6|24}h", "give no times"),
        ("TCGA-AB-2803 TCGA-AC-2805", "give no times"),
        ("{exp|ctrl}{1|2}_{0|6}h", "could name conditions"),
        ("{0|6}h_{I|II|III}", "conditions or replicates"),
        ("{0|6}h_{mean|sd}", "name measures"),
        ("0 5 5.1 10", "a decimal or a replicate"),
        ("E{10|12}_5", "several ways"),
        ("day{1|2}_{0|6}h", "a second time"),
        ("drug_{5|50}_{0|6}h", "what the numbers"),
        ("{A|B}_{0|6}h", "conditions or replicates"),
        ("P{1|2|3}_{0|6}h", "individuals or replicates"),
        ("wt_0h_rep{1|2} wt_6h_rep1 WT_6h_rep2 ko_{0|6}h_rep{1|2}", "both 'wt' and 'WT'"),
        ("{wt|ko}_mock_{0|6}h {WT|ko}_LPS_{0|6}h", "both 'wt' and 'WT'"),
        ("0h_donor{1|2} 6h_donor1 6h_Donor2", "both 'donor2' and 'Donor2'"),
        ("{liver|heart}_rep{1|2} Liver_rep3", "both 'liver' and 'Liver'"),
        ("ann_0h bob_0h cy_6h di_6h", "only one time"),
        ("WT_0h WT_2h wt_4h wt_6h", "both 'WT' and 'wt'"),
    ],
)
def test_ambiguous_names_are_rejected_with_a_suggested_sheet(names, cause):
    with pytest.raises(em.InputError, match=cause) as error:
        read_design(names)
    sheet = parse_suggested_sheet(error.value)
    axis = "category" if names.startswith(("{WT|KO}_rep", "{root|leaf}", "{liver|heart}")) else "time"
    assert list(sheet) == ["sample", axis, "condition", "replicate"]
    assert list(sheet["sample"]) == expand_names(names)
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


@pytest.mark.parametrize(
    ("names", "expected"), [("{bud|bloom|seed}_{1|2}", "bud bloom seed"), ("{A|B}_{0|6}h", "0h 6h | A, B")]
)
def test_suggested_sheet_has_the_best_interpretation(names, expected):
    with pytest.raises(em.InputError) as error:
        read_design(names)
    assert format_design(read_design(names, parse_suggested_sheet(error.value))) == expected


def test_suggested_sheet_requires_only_times():
    with pytest.raises(em.InputError) as error:
        read_design(names := "GSM{11|12|13}")
    with pytest.raises(em.InputError, match="'time' is missing"):
        read_design(names, sheet := parse_suggested_sheet(error.value))
    assert format_design(read_design(names, sheet.assign(time=["0h", "1h", "1d"]))) == "0h 1h 24h"


def test_design_is_invariant_to_name_order():
    names = np.array(expand_names("{WT|KO}_{0h|30min|2h}_D{1|2|3}"))
    order = np.random.default_rng(0).permutation(len(names))
    expected, shuffled = read_design(names), read_design(names[order])
    for field in ("times", "conditions", "blocks"):
        assert list(np.array(getattr(expected, field))[order]) == list(getattr(shuffled, field))


def test_range_index_gives_times():
    assert format_design(read_design(pd.RangeIndex(3))) == "0 1 2"


@pytest.mark.parametrize(
    ("names", "blocks", "is_certain"),
    [
        ("{0|6}h_D{1|2}", "D1 D2 D1 D2", True),
        ("patient{7|9}_day{0|7}", "patient7 patient7 patient9 patient9", True),
        ("{0|6}h_batch{A|B}", "batchA batchB batchA batchB", True),
        ("{0|6}h_Bio{1|2}", "Bio1 Bio2 Bio1 Bio2", False),
        ("{0|6}h_B{1|2}", "B1 B2 B1 B2", False),
        ("{0|6}h_{1|2}", "1 2 1 2", False),
        ("0h_mouse{1|2} 6h_mouse{3|4}", "", False),
        ("{0|6}h_L00{1|2}", "", False),
        ("{0|6}h_rep1", "", False),
    ],
)
def test_labels_that_recur_across_times_are_blocks(names, blocks, is_certain):
    design = read_design(names)
    assert (format_design(design).count("|"), design.blocks, design.blocks_are_certain) == (
        0,
        blocks.split() or None,
        is_certain,
    )
    unblocked = read_design(names, block_key="")
    assert (unblocked.blocks, unblocked.blocks_are_certain) == (None, False)


@pytest.mark.parametrize("columns", ["a_*", "a_0,a_5", ["a_5", "a_0"]])
def test_columns_are_selected_by_name_or_pattern(columns):
    with suppress_messages():
        assert list(select_columns(pd.Index(["a_0", "b_1", "a_5", "b_7"]), columns)) == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"time": "24,0 0,5 2.4e1 0"}, "0 0.5 24"),
        ({"time": "1h30min 0_5h 0"}, "0h 0.5h 1.5h"),
        ({"Time (min)": [30, 0, 5]}, "0min 5min 30min"),
        ({"time": "2024-03-08 2024-03-01"}, "0d 7d"),
        ({"time": "2-4h 10-12h 0-2h"}, "0-2h 2-4h 10-12h"),
        ({"time": "2~h~post 30~min~post 0h"}, "0h 0.5h 2h"),
        ({"time": "0 6 0 6", "experiment": "cold cold heat heat", "notes": ["", "", "", "faint"]}, "0 6 | cold, heat"),
        ({"time": "0 0 6 6", "condition": "t0 t0 t6 t6", "RIN": "8 9 8 9"}, "0 6"),
        ({"stage": "larva pupa adult"}, "larva pupa adult"),
        ({"stage": "E14 P0 adult"}, "E14 P0 adult"),
        ({"stage": "shield bud", "hpf": [6, 10]}, "6h 10h"),
        ({"devStage": "P1 6_weeks E15 P12"}, "E15 P1 P12 6_weeks"),
        ({"harvest": "0h 2h 0h 2h", "dose": [0, 0, 5, 5]}, "0h 2h | 0, 5"),
        ({"when": [0, 5, 20], "RIN": [9.1, 8.7, 9.9]}, "0 5 20"),
        ({"time": "{0|6} {0|6}", "genotype": "wt wt ko ko", "label": "wt0 wt6 ko0 ko6"}, "0 6 | wt, ko"),
        ({"time": [0, 6] * 4, "condition": "a a a a b b b b", "sex": "f f m m f f m m"}, "0 6 | a f, a m, b f, b m"),
        ({"time": [0, 0, 6, 6], "reads": [71, 93, 88, 52], "lane": [1, 2, 1, 2], "donor_id": "x y x y"}, "0 6"),
        ({"time": "0 0 6 6 0 0 6 6", "genotype": ["wt", "ko", "wt ", "ko"] * 2}, "0 6 | wt, ko"),
        ({"time": "post pre"}, "pre post"),
        ({"time": "infected uninfected"}, "uninfected infected"),
        ({"stage": "shield dome"}, "shield dome"),
        ({"dpt": [0, 1, 3]}, "0d 1d 3d"),
        ({"time": [0, 2, 2, 6, 6], "drug": ["", "a", "b", "a", "b"]}, "0 2 6 | , a, b"),
    ],
)
def test_sheets_are_parsed(columns, expected):
    assert format_design(read_sheet_design(columns)) == expected


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"time": [0, None, 2]}, "missing for GSM1001"),
        ({"time": "0 #DIV/0! 2 3"}, "except for .#DIV"),
        ({"time": "6h naive"}, "except for 'naive'"),
        ({"time": "1,000 2,000"}, "Write times as"),
        ({"time": "fed_2h fasted_30min"}, "Write times as"),
        ({"time": "0 6 0 6", "group": "wt_0h wt_6h ko_0h ko_6h"}, "differ in 'group'"),
        ({"phase": "early mid late"}, "no column called time.*--time-key"),
        ({"dose": [0, 10, 100]}, "no column called time"),
        ({"harvest": "0h 2h 0h 2h", "age": "3w 3w 9w 9w"}, "Several columns.*--time-key"),
        ({"day": [1, 1, 2, 2], "hour": [0, 6, 0, 6]}, "Several columns"),
        ({"time": [0, 0, 3, 3, 6, 6], "drug": "no no no no no yes"}, "differ in 'drug'.*--condition-key"),
        ({"time": "0 0 6 6 0 0 6 6", "genotype": "wt ko wt ko wt ko WT ko"}, "both 'wt' and 'WT'"),
        ({"time": "0 0 6 6", "condition": "wt wt wt WT"}, "both 'wt' and 'WT'"),
        ({"time": "0 0 6 6", "strain": "wild~type wild_type wild~type wild~type"}, "both 'wild type' and 'wild_type'"),
        ({"time": "0 0 6 6", "donor": "ann bob Ann bob"}, "both 'ann' and 'Ann'"),
        ({"time": "0 0 0 6 6 6", "genotype": "wt wt* ko wt wt ko"}, r"'genotype' \(wt, wt\*, ko\)"),
        ({"time": "0 0 0 6 6 6", "condition": "wt wt ko wt wtt ko"}, "differ in 'condition'"),
        ({"stage": "larva Larva pupa pupa"}, "both 'larva' and 'Larva'"),
        ({"time": "0 0 6 6", "operator": "ann bob ann bob"}, r"differ in 'operator' \(ann, bob\)(?s:.*)GSM1001,0,bob"),
        ({"leiden": [0, 2, 5], "AvgSpotLen": [50, 100, 150]}, "no column called time"),
        ({"time": [0, 0, 6, 6], "condition": ["a", "b", "a", ""]}, "'condition' is missing"),
    ],
)
def test_ambiguous_sheets_are_rejected(columns, cause):
    with pytest.raises(em.InputError, match=cause):
        read_sheet_design(columns)


@pytest.mark.parametrize(("listed", "cause"), [("aab", "ambiguous: a"), ("xyz", "No column of the sample sheet")])
def test_a_sheet_must_name_the_samples(listed, cause):
    with pytest.raises(em.InputError, match=cause):
        read_design("a b c", pd.DataFrame({"id": list(listed), "time": [0, 1, 2]}))


def test_sheet_matches_other_spellings_of_sample_names():
    sheet = pd.DataFrame({"time": [5, 0, 2], "sample": ["wt-c", "wt-a", "wt-b"], "file": ["x", "y", "x"]})
    assert list(read_design("bam/WT_{a|b|c}.bam", sheet).times) == [0, 2, 5]


def test_named_stages_follow_the_sheet_and_unlisted_samples_are_reported():
    sheet, notes = pd.DataFrame({"stage": ["larva", "pupa", "adult"]}, ["c", "a", "b"]), []
    assert format_design(read_design("a b c d", sheet, notes=notes)) == "larva pupa adult"
    assert "does not list them: d" in notes[0]


def test_sheet_without_times_must_add_conditions_or_replicates():
    sheet = pd.DataFrame({"diet": ["lean", "rich"] * 2, "note": "fine"}, expand_names(names := "{0|6}h_{1|2}"))
    assert format_design(read_design(names, sheet)) == "0h 6h | lean, rich"
    with pytest.raises(em.InputError, match="gives no times, conditions or replicates"):
        read_design(names, sheet[["note"]])


@pytest.mark.parametrize(
    ("heading", "labels"),
    [
        ("AvgSpotLen", "100 150"),
        ("Bases", "2000000 3000000"),
        ("Bytes", "1.2Gb 1.4Gb"),
        ("ReleaseDate", "2019-04-05T00:00:00Z 2020-01-02T00:00:00Z"),
        ("create_date", "Apr May"),
        ("Instrument", "HiSeq~2500 NextSeq~500"),
        ("instrument_model", "HiSeq NovaSeq"),
        ("LibraryLayout", "PAIRED SINGLE"),
        ("DATASTORE filetype", "fastq,sra sra,fastq"),
        ("Center Name", "GEO Broad"),
        ("version", "1 2"),
        ("study", "SRP1 SRP2"),
    ],
)
def test_run_table_metadata_is_ignored(heading, labels):
    columns = {"time": "0 0 0 0 6 6 6 6", "genotype": "wt wt ko ko wt wt ko ko", heading: expand_names(labels) * 4}
    design = read_sheet_design(columns | {"Experiment": [f"SRX{row}" for row in range(8)]})
    assert (format_design(design), design.blocks, design.libraries) == ("0 6 | wt, ko", None, None)


def test_averaging_over_a_factor_warns():
    columns, notes = {"time": [0, 6] * 4, "drug": "a a a a b b b b", "sex": "f f m m f f m m"}, []
    assert format_design(read_sheet_design(columns, condition_key="drug", notes=notes)) == "0 6 | a, b"
    assert "differ in 'sex' are averaged" in "".join(notes)
    read_design(names := "{WT|KO}_{0|6}h", pd.DataFrame({"time": [0, 6, 0, 6]}, expand_names(names)), notes=notes)
    assert "'WT', 'KO' are averaged" in "".join(notes)


@pytest.mark.parametrize(
    ("heading", "labels", "is_certain"),
    [("Patient ID", "7 9", True), ("batch", "x y", True), ("Replicates", "D1 D2", True), ("replicate", "1 2", False)],
)
def test_blocks_are_inferred_from_a_sheet(heading, labels, is_certain):
    design = read_sheet_design({"time": [0, 0, 6, 6], heading: labels.split() * 2})
    assert (format_design(design), design.blocks, design.blocks_are_certain) == ("0 6", labels.split() * 2, is_certain)


def test_block_key_accepts_any_recurring_column():
    columns = {"time": [0, 0, 6, 6], "litter": "x y x y", "tube": "a b c d"}
    design = read_sheet_design(columns, block_key="litter")
    assert (format_design(design), design.blocks, design.blocks_are_certain) == ("0 6", list("xyxy"), True)
    for key, cause in [("tube", "must recur"), ("cage", "no column 'cage'")]:
        with pytest.raises(em.InputError, match=cause):
            read_sheet_design(columns, block_key=key)


def test_obs_gives_times_and_conditions_can_be_averaged():
    obs = {"age": [1, 5, 1, 5], "diet": ["lean", "lean", "rich", "rich"]}
    assert format_design(read_design("a b c d", obs=obs, time_key="age")) == "1 5 | lean, rich"
    assert format_design(read_design("a b c d", obs=obs, time_key="age", condition_key=[])) == "1 5"


def test_an_ordered_categorical_may_mix_names_and_times():
    stages = ["naive", "2h", "1d", "memory"]
    with suppress_messages():
        assert format_design(read_time_column(pd.Series(pd.Categorical(stages[::-1], stages, True)))) == " ".join(
            stages
        )


def read_sample_names(file, columns=None):
    names = em.read(file).obs_names
    with suppress_messages():
        return names[select_columns(names, columns)]


@pytest.mark.parametrize(
    ("file", "sheet", "expected", "blocks", "is_certain"),
    [
        ("data/timecourse/zebrafish_mzsox_counts.tsv", None, "2.5 3 3.5 4 4.5 5 5.5 6 | WT, MZsox", 3, False),
        ("data/timecourse/Spellman_Yeast_Cell_Cycle.tsv", None, " ".join(map(str, range(1, 17))), 0, False),
        ("data/timecourse/tcell_counts.csv.gz", None, "0h 6h 12h 24h 48h 72h | , ctr, act", 4, True),
        ("data/timecourse/tcell_counts.csv.gz", "tcell_samples.csv", "0 6 12 24 48 72 | Initiation, ctr, act", 4, True),
        (
            "data/timecourse/fission_counts.csv.gz",
            "fission_samples.csv",
            "0min 15min 30min 60min 120min 180min | wt, mut",
            3,
            False,
        ),
        ("formats/timecourse-cyano/cyano.txt", None, "0h 0.25h 1h 6h 15h", 0, False),
        ("formats/timecourse-missing/DataExample.csv", None, " ".join(map(str, range(2, 50, 2))), 3, False),
        ("cases/stage_sheet/table.csv", "sheet.csv", "E15 P1 P5 P12 6_weeks | wt, ko", 0, False),
        ("cases/replicate_taken_for_time/table.csv", None, "0d 1d 3d 5d | QN, J27, E58", 3, False),
        ("cases/star_suffixes/table.csv", None, "0h 2h 6h 12h", 3, False),
        ("cases/embryonic_postnatal/table.csv", None, "E14 E18 P0 P4 P10", 2, False),
        ("cases/named_stage_replicates/table.csv", None, "bud bloom fruit seed", 2, False),
        (
            "cases/second_factor/table.csv",
            "sheet.csv",
            "12 24 48 | mock accA, primed accA, mock accB, primed accB",
            2,
            False,
        ),
    ],
)
def test_real_designs_are_parsed(shared, file, sheet, expected, blocks, is_certain):
    design = read_design(read_sample_names(shared / file), sheet and (shared / file).with_name(sheet))
    assert (format_design(design), len(set(design.blocks or [])), design.blocks_are_certain) == (
        expected,
        blocks,
        is_certain,
    )


@pytest.mark.parametrize("series", [["alpha"], ["cdc15"], ["cdc28"], ["cdc15", "cdc28"], ["alpha", "cdc28", "elu"]])
def test_series_in_one_table_are_conditions(shared, series):
    names = read_sample_names(shared / "data/timecourse/spellman_full.tsv", [f"{name}_*" for name in series])
    design = read_design(names)
    assert list(design.times) == [float(name.split("_")[1]) for name in names]
    assert design.conditions == [name.split("_")[0] if len(series) > 1 else "" for name in names]


@pytest.mark.parametrize(
    "file",
    ["cases/sequencer_names/table.csv", "cases/stage_sheet/table.csv", "data/timecourse/fission_counts.csv.gz"],
)
def test_real_names_without_a_design_are_rejected(shared, file):
    with pytest.raises(em.InputError, match="sample,time,condition,replicate"):
        read_design(read_sample_names(shared / file))
