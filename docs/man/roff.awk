function escape(text) {
    gsub(/\\/, "\\e", text)
    gsub(/-/, "\\-", text)
    gsub(/`/, "\\(ga", text)
    gsub(/'/, "\\(aq", text)
    gsub(/~/, "\\(ti", text)
    return "\\&" text
}

function trim(text) {
    sub(/^ +/, "", text)
    return text
}
