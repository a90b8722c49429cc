"""Bands: where a mask leaves each row few columns, compute and store only those.

    t[i < 1000, j < 1000] = exp(where(i - 4 < j and j <= i, x[i] * x[j], -inf))
    y[i < 1000] = sum[j < 1000](t[i, j])
    z[j < 1000] = sum[i < 1000](t[i, j] * x[i])

The column `j` becomes `origin + d`, where `d` runs over a window that holds all that the mask
leaves of a row. A narrow band is skewed, so that each row has a window of its own:

    t[d < 4, i < 1000] = exp(x[i] * x[i + d - 3])
    y[i < 1000] = sum[d < 4 if 0 <= i + d - 3](t[d, i])
    z[j < 1000] = sum[d < 4 if j - d + 3 < 1000](t[d, j - d + 3] * x[j - d + 3])

A matrix product needs its rows to share their columns, so there a block of rows has one window.
That is also how a mask from data is served. `lowering/windows.py` describes the result.

Inside its window a stage computes what it did, mask and all. A window is never empty, so the
softmax of a row that is masked whole is still NaN. Terms outside it are left out, and a NaN among
them no longer spreads. Stages inside scans do not change. In reading order:

    fills      the constant that a value is wherever a condition fails
    sites      each loop nest, and the conditions that make its terms vanish
    bounds     solves conditions on indices for the ends of a row
    search     finds the ends of a block of rows at run time, from data
    regions    the nests and the tensors that one band narrows
    narrowing  restates those over a window
    tables     makes the windows of blocks of rows
    choices    picks the kind of window for a band
    shifted    computes a skewed band again for those that read across its rows
    diagonals  skews a temporary whose subscripts alone keep to a band
    driver     finds the bands
"""
