@echo off
rem Usage: scripts\pronounce [WORD...]
rem Runs examples\pronounce.py, after installing what it needs into .venv.
setlocal
cd /d "%~dp0.."
python scripts\setup examples
if errorlevel 1 exit /b 1
.venv\Scripts\python examples\pronounce.py %*
