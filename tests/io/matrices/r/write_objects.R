# Writes the files in objects/ from made-up counts. Run it in this folder, once for each set of packages:
#
#   Rscript write_objects.R base      R 4.2.2, Matrix 1.5-3
#   Rscript write_objects.R bioc      SingleCellExperiment 1.20.0, SummarizedExperiment 1.28.0, HDF5Array 1.26.0
#   Rscript write_objects.R seurat3   Seurat 3.2.3
#   Rscript write_objects.R h5seurat  Seurat 4.3.0, SeuratDisk 0.0.0.9019
#   Rscript write_objects.R seurat4   Seurat 4.3.0, SeuratObject 4.1.3
#   Rscript write_objects.R seurat5   R 4.5.3, SeuratObject 5.4.0
#   Rscript write_objects.R merged_types  R 4.5.3, SeuratObject 5.4.0
#   Rscript write_objects.R visium    R 4.5.3, with SeuratObject 5.2.0 and with 5.4.0
library(Matrix)

genes <- c("MT-CO1", "HLA-DRA", paste0("G", 10:1))
cells <- paste0("c", 8:1, "-1")
dense <- outer(1:12, 1:8, function(gene, cell) (gene * cell + gene %/% 2 + cell %/% 3) %% 7 * ((gene + cell) %% 3 > 0))
dimnames(dense) <- list(genes, cells)
counts <- as(dense, "dgCMatrix")
logged <- log1p(counts / 7)
antibodies <- counts[1:3, ] * 10
rownames(antibodies) <- c("CD3", "CD4", "CD8")
about <- data.frame(
  type = factor(c("T", "B", NA, "T", "B", "T", "B", "T"), levels = c("T", "B", "NK")),
  donor = c("Zo\u00eb", iconv("Ren\u00e9", "UTF-8", "latin1"), NA, "d", "d", "d", "d", "d"),
  age = c(1:7, NA), score = c(NA, 1:7 / 2), kept = c(TRUE, FALSE, NA, rep(TRUE, 5)), half = rep(c("a", "b"), 4),
  row.names = cells, stringsAsFactors = FALSE
)
spots <- data.frame(tissue = 1, row = 1:8, col = 1:8, imagerow = 1:8 * 10, imagecol = 1:8, row.names = cells)[8:1, ]
write <- function(object, name, ...) saveRDS(object, file.path("objects", paste0(name, ".rds")), ...)

base <- function() {
  write(counts, "sparse")
  write(as(counts, "TsparseMatrix"), "triplets", compress = "bzip2")
  write(as(counts, "RsparseMatrix"), "by_rows", compress = "xz")
  write(counts, "uncompressed", compress = FALSE)
  write(counts, "version2", version = 2)
  write(counts, "ascii", ascii = TRUE)
  write(Matrix(dense, sparse = FALSE), "dense_s4")
  write(forceSymmetric(counts[1:8, ]), "symmetric")
  write(list(`Gene Expression` = counts, `Antibody Capture` = antibodies), "read10x")
  write(unname(dense), "nameless")
  write(`dimnames<-`(counts, list(as.character(100001:99990), as.character(c(1e5, 0.1 + 0.2, 1:6)))), "deferred")
  write(function(x) stop("evaluated"), "function")

  gaps <- dense / 3
  gaps[2, 3] <- NA
  tables <- list(
    matrix = dense, gaps = gaps, integers = `storage.mode<-`(gaps, "integer"),
    frame = data.frame(dense, biotype = factor("coding"), Length = 112:101, check.names = FALSE),
    named_in_column = data.frame(gene = genes, dense, row.names = NULL, check.names = FALSE)
  )
  for (name in names(tables)) {
    write(tables[[name]], name)
    write.csv(tables[[name]], file.path("objects", paste0(name, ".csv")))
  }

  # All that a workspace may hold beside the data.
  space <- list2env(setNames(as.list(1:1200), paste0("v", 1:1200)))
  space$first <- counts
  space$samples <- list(a = counts[, 1:3], b = counts[, 4:8])
  space$bytes <- structure(as.raw(1:5), note = "raw")
  space$compiled <- compiler::cmpfun(eval(quote(function(x) for (i in x) (function(y) stop(y + 1))(i)), globalenv()))
  space$others <- list(.BaseNamespaceEnv, as.environment("package:stats"), sum, y ~ x, 1i, new("externalptr"))
  space$lazy <- new.env(parent = emptyenv())
  space$lazy$itself <- space$lazy
  delayedAssign("promise", stop("evaluated"), globalenv(), space$lazy)
  suppressWarnings(save(list = ls(space), envir = space, file = "objects/workspace.RData", compress = "xz"))
}

bioc <- function() {
  library(SingleCellExperiment)
  more <- DataFrame(about, day = as.Date("2020-02-28") + 0:7, run = Rle(c("x", "y"), c(3, 5)), rank = 8:1)
  more$qc <- DataFrame(sum = colSums(dense))
  more$lists <- as.list(1:8)
  rows <- DataFrame(ID = paste0("id", 1:12))
  sce <- SingleCellExperiment(list(logcounts = logged, counts = counts), colData = more, rowData = rows)
  altExp(sce, "ADT") <- SummarizedExperiment(list(counts = antibodies))
  write(sce, "sce")
  converted <- SingleCellExperiment(list(counts = counts * 2), colData = about, mainExpName = "SCT")
  altExp(converted, "RNA") <- SingleCellExperiment(list(counts = counts))
  write(converted, "sce_from_sct")
  write(SummarizedExperiment(list(dense), colData = about, rowData = rows), "se")
  ranges <- setNames(GRanges("chr1", IRanges(1:12, width = 5), ID = rows$ID), genes)
  write(SummarizedExperiment(list(counts = dense), colData = about, rowRanges = ranges), "se_ranged")
  on_disk <- HDF5Array::writeHDF5Array(dense, "counts.h5", "counts")
  on_disk@seed@filepath <- "counts.h5"
  write(SummarizedExperiment(list(counts = on_disk)), "se_on_disk")
  write(SummarizedExperiment(list(counts = dense, scaled = on_disk), checkDimnames = FALSE), "se_partly_on_disk")
  unlink("counts.h5")
}

seurat <- function() {
  object <- CreateSeuratObject(counts, meta.data = about)
  object[["RNA"]] <- AddMetaData(object[["RNA"]], setNames(paste0("id", 1:12), genes), "gene_id")
  object[["ADT"]] <- CreateAssayObject(antibodies)
  Idents(object) <- rep(c("early", "late"), each = 4)
  object
}

seurat3 <- function() {
  library(Seurat)
  write(ScaleData(NormalizeData(seurat())), "seurat3")
}

h5seurat <- function() {
  library(Seurat)
  SeuratDisk::SaveH5Seurat(NormalizeData(seurat()), "objects/seurat4.h5Seurat", overwrite = TRUE)
  system("gzip -9nf objects/seurat4.h5Seurat")
}

seurat4 <- function() {
  library(Seurat)
  object <- FindVariableFeatures(NormalizeData(seurat()), selection.method = "mvp") # logs functions among its commands
  object[["corrected"]] <- CreateSCTAssayObject(counts * 2)
  DefaultAssay(object) <- "corrected"
  object[["slice"]] <- new(
    "VisiumV1", image = array(0, c(1, 1, 3)), scale.factors = scalefactors(1, 1, 1, 1), coordinates = spots,
    spot.radius = 1, assay = "RNA", key = "slice_"
  )
  write(object, "seurat4")
  object@assays <- object@assays["corrected"]
  write(object, "seurat4_corrected")
  write(CreateSeuratObject(CreateAssayObject(data = logged)), "seurat4_logged")
}

seurat5 <- function() {
  library(SeuratObject)
  object <- seurat()
  LayerData(object, "data") <- logged
  LayerData(object, "scale.data") <- dense[1:4, ] - 1
  centroids <- CreateCentroids(data.frame(x = spots$imagecol, y = spots$imagerow, cell = rownames(spots)))
  object[["fov"]] <- CreateFOV(list(centroids = centroids), type = "centroids", assay = "RNA")
  write(object, "seurat5")
  save(object, about, file = "objects/seurat5.RData")
  object[["RNA"]] <- split(object[["RNA"]], object$half)
  write(object, "seurat5_split")
  write(merge(CreateSeuratObject(counts[1:10, 1:3]), CreateSeuratObject(counts[12:2, 4:8])), "seurat5_merged")
  write(CreateSeuratObject(list(`Gene Expression` = counts, `Antibody Capture` = antibodies)), "seurat5_read10x")
  write(CreateSeuratObject(list(raw = counts, clean = counts * 2)), "seurat5_overlapping")
}

merged_types <- function() {
  library(SeuratObject)
  typed <- function(cells, proteins = antibodies) {
    CreateSeuratObject(list(`Gene Expression` = counts[, cells], `Antibody Capture` = proteins[, cells]))
  }
  write(merge(typed(1:3), typed(4:8)), "seurat5_cite_merged")
  write(merge(CreateSeuratObject(counts[, 1:3]), typed(4:8)), "seurat5_cite_merged_with_rna")
  clash <- CreateSeuratObject(rbind(counts, antibodies)[, 1:3])
  write(merge(clash, typed(4:8)), "seurat5_cite_clash")
}

# Read10X_Image puts imagerow first in Seurat 5.1 to 5.3. From 5.4 it puts imagecol first, and sets the orientation.
visium <- function() {
  library(SeuratObject)
  setClass("VisiumV2", contains = "FOV", slots = list(image = "array"))
  save_slide <- function(axes, name, ...) {
    object <- CreateSeuratObject(counts)
    fov <- CreateFOV(spots[, axes], type = "centroids", radius = 1, assay = "RNA", key = "slice_")
    object@images$slice <- new("VisiumV2", fov, image = array(0, c(1, 1, 3)), ...)
    write(object, name)
  }
  version <- packageVersion("SeuratObject")
  save_slide(c("imagerow", "imagecol"), if (version < "5.3") "visium_rows_first" else "visium_orientation_unset")
  if (version >= "5.3") save_slide(c("imagecol", "imagerow"), "visium_horizontal", coords_x_orientation = "horizontal")
}

invisible(get(commandArgs(TRUE))())
