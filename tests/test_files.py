import csv
import gzip
import io

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.io import mmwrite

from adae._io.inputs import open_input
from adae._io.outputs import write_table
from adae._io.sheet import Sheet

TABLE = "gene,001,002,003\nA,1.5,2,3\nB,4,,6.25\n"
SHEET = "batch,sample,age\n01,003,70.5\n02,001,NA\n02,002,41\n"


def opened(tmp_path, table=TABLE, sheet=SHEET, name="table.csv", sheet_name="sheet.csv", **roles):
    for path, text in ((name, table), (sheet_name, sheet)):
        (tmp_path / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    with open_input(tmp_path / name, Sheet(tmp_path / sheet_name, **roles)) as source:
        return source


def read(tmp_path, *files, **options):
    return opened(tmp_path, *files, **options).adata


def workbook(*rows):
    table = pd.DataFrame([dict(enumerate(row)) for row in rows])
    table.to_excel(file := io.BytesIO(), header=False, index=False, startrow=1, startcol=1)
    return file.getvalue()


FEATURE_COUNTS = """# Program:featureCounts v2.0.6; Command:"featureCounts" "-a" "genes.gtf"
Geneid\tChr\tStart\tEnd\tStrand\tLength\tbam/001.bam\t002_Aligned.out.bam\t003/hits.sorted.bam
A\t1\t248956422\t248956999\t+\t578\t1.5\t2\t3
B\tX;X\t1;5\t4;9\t-;-\t9\t4\tNA\t6.25
"""
SERIES_MATRIX = (
    '!Series_title\t"A study"\n\n'
    + 40 * '!Sample_characteristics_ch1\t"a: 1"\t"a: 2"\t"a: 3"\n'
    + '!series_matrix_table_begin\n"ID_REF"\t"001"\t"002"\t"003"\n"A"\t1.5\t2\t3\n"B"\t4\tnull\t6.25\n'
    + "!series_matrix_table_end\n"
)


def as_european(text):
    return text.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"table": gzip.compress(TABLE.encode()), "name": "table.CSV.gz"},
        {"table": "id,A,B\n001,1.5,4\n002,2,NA\n003,3,6.25"},
        {"table": "\ufeff" + TABLE.replace("\n", "\r\n"), "sheet": "\ufeff" + SHEET.replace("\n", "\r")},
        {"table": as_european(TABLE), "sheet": as_european(SHEET)},
        {"table": '"001"\t"002"\t"003"\n"A"\t1.5\t2\t3\n"B"\t4\tNA\t6.25\n'},
        {"table": '"","gene","001","002","003"\n"1","A",1.5,2,3\n"2","B",4,NA,6.25\n'},
        {"table": "Run 7,,,,\n,,,,\n" + TABLE.replace("\n", ",\n,,,,\n"), "sheet": "# cohort\n" + SHEET},
        {"table": TABLE.replace(",", " , "), "sheet": SHEET + "01,004,unknown\n"},
        {"table": FEATURE_COUNTS},
        {"table": "001,002,003,gene\n1.5,2,3,A\n4,,6.25,B\n"},
        {"table": SERIES_MATRIX},
        {"table": "gene_id\tgene_name\t001\t002\t003\nA\tTP53\t1.5\t2\t3\nB\tNA\t4\t\t6.25\n"},
        {"table": TABLE + "__no_feature,900,900,900\nN_unmapped,7,7,7\n"},
        {"table": '"001" "002" "003"\n"A" 1.5 2 3\n"B" 4 NA 6.25\n'},
        {"table": '"","gene","001","002","003"\n"3","A",1.5,2,3\n"8","B",4,NA,6.25\n'},
        {"table": '"gene","001","002","003"\n"A",1.5,2,3,\n"B",4,NA,6.25,\n'},
        {"table": 'gene,001,002,003,length\nA,1.5,2,3,"1,200"\nB,4,,6.25,900\n'},
        {"table": "id,age,A,B\n001,1,1.5,4\n002,1,2,NA\n003,1,3,6.25"},
        {
            "table": workbook(
                ["Run 7"], ["gene", "001", "002", "003"], ["A", 1.5, 2, 3], ["B", 4, None, 6.25]
            ),
            "sheet": workbook(["batch", "id", "age"], ["01", "003", 70.5], ["02", "001"], ["02", "002", 41]),
            "name": "table.xlsx",
            "sheet_name": "sheet.xlsx",
        },
        {"sheet": '"batch"\t"age"\n"003"\t"01"\t70.5\n"001"\t"02"\tNA\n"002"\t"02"\t41\n'},
    ],
)
def test_the_fields_files_read_as_clean_ones(tmp_path, files):
    adata = read(tmp_path, **files)
    assert (list(adata.obs_names), list(adata.var_names)) == (["001", "002", "003"], ["A", "B"])
    assert_array_equal(adata.X, [[1.5, 4], [2, np.nan], [3, 6.25]])
    assert list(adata.obs.columns) == ["batch", "age"]
    assert list(adata.obs["batch"]) == ["02", "02", "01"]
    assert_array_equal(adata.obs["age"], [np.nan, 41, 70.5])


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"table": TABLE.encode("utf-16")}, "not UTF-8"),
        ({"table": gzip.compress(TABLE.encode())[:-12], "name": "t.csv.gz"}, "truncated"),
        ({"table": ""}, "needs a header"),
        ({"table": TABLE.replace(",", ":")}, "Separate them"),
        ({"table": "001,002,003\n1.5,2,3\n4,5,6\n"}, "starts with a sample"),
        ({"name": "table.xlsx"}, "not what its name says"),
        ({"table": TABLE + "C,1,2,3,4\n"}, "line 4: 5 cells"),
        ({"table": TABLE + '"C,1,2,3\n'}, "stray quote"),
        ({"table": TABLE + "C,1,2"}, "line 4: 3 cells"),
        ({"table": TABLE.replace("6.25", "6.25 ng")}, "line 3, column '003': '6.25 ng' is not a number"),
        ({"table": 'gene,001,002,003\nA,"1,234",2,3\n'}, "decimals or thousands"),
        ({"table": "gene;001;002;003\nA;1.234;2;3\n"}, "decimals or thousands"),
        ({"table": "gene\t001\t002\t003\nA\t1.234\t715\t3\n"}, "decimals or thousands"),
        ({"sheet": "id,n\n001,1 500\n002,2 100\n003,9 000\n", "guessed": ["n"]}, "'1 500' is not a plain"),
        ({"table": TABLE + 'C,"1,234",2,3\n'}, "both points and commas"),
        ({"table": TABLE + "C,1,1,1\nSum,6.5,3,10.25\n"}, "'Sum' .* is the total"),
        ({"table": TABLE.replace("00", "X00")}, "has '001' for 'X001'"),
        ({"sheet": SHEET.replace(",00", ",")}, "Excel drops leading zeros"),
        ({"table": TABLE.replace("003", "004")}, r"1 of the 3 samples .* \['004'\]"),
        ({"table": "id,A\n001,1\n002,2\nmean,3\n"}, r"1 of the 3 samples .* \['mean'\]"),
        ({"table": TABLE.replace("003", "001")}, "more than once in .*table.csv"),
        ({"sheet": SHEET + "01,001,3\n"}, "more than once in .*sheet.csv"),
        ({"sheet": SHEET + "01,A,3\n01,B,4\n"}, "Both the rows and the columns"),
        ({"sheet": "a,b\n001,002\n002,003\n003,001\n"}, "different orders"),
        ({"table": TABLE.replace("00", ""), "sheet": '"",batch\n1,p\n2,q\n3,q\n'}, "No column"),
        (
            {"sheet": SHEET.replace("NA", ">89"), "guessed": ["batch", "age"]},
            "'>89' is not a plain number",
        ),
    ],
)
def test_doubtful_tables_are_refused_with_the_cause(tmp_path, files, words):
    with pytest.raises(ValueError, match=words):
        read(tmp_path, **files)


def test_three_decimals_and_decomposed_accents_are_read(tmp_path):
    adata = read(tmp_path, "gene\tZoe\u0308\tb\nA\t7.125\t8.000\n", "id,batch\nb,x\nZo\u00eb,y\n")
    assert_array_equal(adata.X, [[7.125], [8]])
    assert adata.obs["batch"].to_dict() == {"Zoe\u0308": "y", "b": "x"}


def test_annotation_is_kept_and_named(tmp_path, caplog):
    var = read(tmp_path, FEATURE_COUNTS).var
    assert var.loc["B"].to_dict() == {
        "Chr": "X;X",
        "Start": "1;5",
        "End": "4;9",
        "Strand": "-;-",
        "Length": "9",
    }
    assert "Chr, Start, End, Strand, Length" in caplog.text
    adata = read(tmp_path, "id,tissue,A\n001,lung,1\n002,gut,2\n")
    assert (list(adata.obs["tissue"]), list(adata.var_names)) == (["lung", "gut"], ["A"])


@pytest.mark.parametrize("codes", [("1.1", "1.10", "1.2"), ("1E2", "10E1", "2E2")])
def test_batches_that_look_like_one_number_stay_apart(tmp_path, codes):
    sheet = "id,batch\n001,{}\n002,{}\n003,{}\n".format(*codes)
    assert tuple(read(tmp_path, sheet=sheet, guessed=["batch"]).obs["batch"]) == codes


def test_a_measurement_may_spell_a_number_in_two_ways(tmp_path):
    doses = ["0.50", *(f"{i}.5" for i in range(19))]
    sheet = "id,dose\n" + "".join(f"s{i},{dose}\n" for i, dose in enumerate(doses))
    table = "id,A\n" + "".join(f"s{i},1\n" for i in range(20))
    assert_array_equal(read(tmp_path, table, sheet, guessed=["dose"]).obs["dose"], np.array(doses, float))


@pytest.mark.parametrize(("last", "quoting"), [("repeat", csv.QUOTE_MINIMAL), ("", csv.QUOTE_NONNUMERIC)])
def test_a_sheet_from_r_whose_rows_end_in_an_empty_cell(tmp_path, last, quoting):
    sheet = pd.DataFrame(
        {"batch": list("ab") * 25, "note": [""] * 49 + [last]}, [f"{i:03}" for i in range(50)]
    )
    adata = read(tmp_path, sheet=sheet.to_csv(sep="\t", index_label=False, quoting=quoting))
    assert list(adata.obs["batch"]) == ["b", "a", "b"]


def test_a_table_of_many_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("adae._io.delimited.BLOCK_CELLS", 1)
    table = "gene,001,002,003\n" + "".join(f"g{i},{i},1,2\n" for i in range(70)) + 70 * "\n"
    assert_array_equal(read(tmp_path, table).X[0], np.arange(70))
    with pytest.raises(ValueError, match="line 142, column '002'"):
        read(tmp_path, table + "last,1,x,3\n")
    with pytest.raises(ValueError, match="decimals or thousands"):
        read(tmp_path, table + 'last,1,"1,234",3\n')


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (",001,note,002\nA,1,007,2\nB,,-,4\n", ",001,note,002\nA,1,007,3\nB,NA,-,5\n"),
        ("id,A,note,B\n002,0.5,x,4\n001,8,y,0\n", "id,A,note,B\n002,0.65,x,5.2\n001,10.4,y,0.0\n"),
    ],
)
def test_new_values_come_back_in_the_tables_shape(tmp_path, table, expected, layout):
    adata, _, table = opened(tmp_path, table)
    write_table(table.holding(layout(adata.X.astype(float) * 1.3)), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == expected


@pytest.mark.parametrize("name", [".", "run_matrix.mtx.gz", "cells.h5"])
def test_10x_data_are_joined_to_the_sheet_by_barcode(tmp_path, name):
    counts = sparse.csc_matrix([[1, 0, 3], [0, 5, 6]])
    barcodes, features = ["AC-1", "GT-1", "AC-2"], {"id": ["E1", "E2"], "name": ["A", "B"]}
    features |= {"feature_type": ["Gene Expression"] * 2, "genome": ["hg38"] * 2}
    with gzip.open(tmp_path / "run_matrix.mtx.gz", "wb") as file:
        mmwrite(file, counts)
    for part, lines in (("barcodes", pd.Series(barcodes)), ("features", pd.DataFrame(features).iloc[:, :3])):
        lines.to_csv(tmp_path / f"run_{part}.tsv.gz", sep="\t", header=False, index=False)
    with h5py.File(tmp_path / "cells.h5", "w") as file:
        for part in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{part}"] = np.array(getattr(counts, part), np.int32)
        file["matrix/barcodes"] = np.array(barcodes, "S")
        for part, values in features.items():
            file[f"matrix/features/{part}"] = np.array(values, "S")
    (tmp_path / "sheet.csv").write_text("barcode,donor\nAC-2,q\nAC-1,p\n")
    with open_input(tmp_path / name, Sheet(tmp_path / "sheet.csv")) as (adata, *_):
        assert adata.obs["donor"].to_dict() == {"AC-1": "p", "AC-2": "q"}
        assert adata.to_df().to_dict("list") == {"A": [1, 3], "B": [0, 6]}
    with open_input(tmp_path / name) as (adata, *_):
        assert list(adata.obs_names) == barcodes


def test_a_typeset_minus_sign_is_a_minus_sign(tmp_path):
    adata = read(tmp_path, TABLE.replace("1.5", "\N{MINUS SIGN}1.5"))
    assert adata["001", "A"].X.item() == -1.5
