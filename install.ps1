# Installs gpupool for this user, through uv, and then runs it with any arguments: .\install.ps1 up
# docs/install.md lists its variables. install.sh is the same for Linux and macOS, and gpupool/cli/installer.py
# does the rest. An invite's line runs this inside the user's own shell, so it throws and never exits.

# The package that the server in the arguments hands out, if they hold an invite.
function Get-PoolPackage([string[]]$Words, [string]$Work) {
    $server = $token = $last = ''
    foreach ($word in $Words) {
        if ($last -eq '--server') { $server = $word.TrimEnd('/') }
        if ($last -eq '--join') { $token = $word }
        $last = $word
    }
    if (-not ($server -and $token)) { return }
    $secret, $pin = $token.Split('.')
    $flags = '--silent', '--show-error', '--remote-name', '--remote-header-name', '-H', "X-API-Key: $secret"
    if ($pin) { $flags += '--insecure', '--pinnedpubkey', "sha256//$($pin.Replace('_', '/').Replace('-', '+'))=" }
    Push-Location -LiteralPath $Work
    try { curl.exe @flags "$server/api/v1/package" } finally { Pop-Location }
    if ($LASTEXITCODE) { throw "Cannot download gpupool from $server. Check the address, and run the line again." }
    $file = Get-ChildItem -LiteralPath $Work | Select-Object -First 1
    if ($file.Name -like 'gpupool-*.whl') { return $file.FullName }
    if ($file -and (Get-Content -LiteralPath $file.FullName -Raw) -match '"message": *"([^"]*)"') { throw $Matches[1] }
    throw "$server gave no package. Check that it is a gpupool server, and that it runs."
}

function Find-Uv([string]$Work) {
    $installed = Get-Command uv, "$HOME/.local/bin/uv" -CommandType Application -ErrorAction Ignore
    if ($installed) { return @($installed)[0].Path }
    Write-Host 'Fetching uv ...'
    $script, $uv = "$Work/get-uv.ps1", "$Work/uv/bin/uv"
    curl.exe -fsSL --connect-timeout 15 -o $script https://astral.sh/uv/install.ps1
    if (-not $LASTEXITCODE) {
        $env:UV_UNMANAGED_INSTALL = "$Work/uv/bin"
        try { & (Get-Process -Id $PID).Path -NoProfile -ExecutionPolicy Bypass -File $script | Out-Null }
        finally { $env:UV_UNMANAGED_INSTALL = $null }
    }
    # pip is for where only a mirror of packages can be reached.
    if (-not (Get-Command $uv -ErrorAction Ignore) -and (Get-Command python -ErrorAction Ignore)) {
        $mirror = @(if ($env:UV_DEFAULT_INDEX) { '--index-url', $env:UV_DEFAULT_INDEX })
        python -m pip install --quiet --only-binary ':all:' --target "$Work/uv" @mirror uv | Out-Host
    }
    if (Get-Command $uv -ErrorAction Ignore) { return (Get-Command $uv).Path }
    throw 'Cannot fetch uv. Install it (https://docs.astral.sh/uv/), and run this again.'
}

# Gives the path of the installed program.
function Install-Gpupool([string[]]$Words, [string]$Work) {
    $source = $env:GPUPOOL_SOURCE
    if (-not $source) { $source = Get-PoolPackage $Words $Work }
    if (-not $source -and $PSScriptRoot -and (Test-Path -LiteralPath "$PSScriptRoot/src/gpupool")) {
        $source = $PSScriptRoot
    }
    if (-not $source) { throw 'Run this from a clone of gpupool, or set GPUPOOL_SOURCE to its wheel or git+URL.' }
    $uv = Find-Uv $Work

    $wanted = if ($env:UV_PYTHON) { $env:UV_PYTHON } else { '>=3.11,<3.14' }
    & $uv venv --quiet --no-project --python $wanted "$Work/stage"
    if ($LASTEXITCODE) {
        throw 'uv found no Python, and could not download one. Install Python 3.11 to 3.13, and run this again.'
    }
    & $uv pip install --quiet --no-deps --reinstall --python "$Work/stage" $source
    if ($LASTEXITCODE) { throw "Cannot install gpupool from $source." }
    $python = if (Test-Path -LiteralPath "$Work/stage/Scripts") { 'Scripts/python.exe' } else { 'bin/python' }
    & "$Work/stage/$python" -I -m gpupool.cli.installer $uv $source "$Work/program" | Out-Host
    if ($LASTEXITCODE) { throw 'gpupool was not installed.' }
    [IO.File]::ReadAllText("$Work/program")
}

$work = [IO.Directory]::CreateDirectory((Join-Path ([IO.Path]::GetTempPath()) "gpupool-$(New-Guid)")).FullName
try { $program = Install-Gpupool $args $work } finally { Remove-Item -LiteralPath $work -Recurse -Force }
if ($args) {
    & $program @args
    if ($PSCommandPath) { exit $LASTEXITCODE }  # run from a line, `exit` would close the terminal
}
